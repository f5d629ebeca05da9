/* The C compiler's own long double arithmetic, as the reference for ours. */
#include <float.h>
#include <math.h>
#include <string.h>

enum { SUM = 0, PROD = 1, MAX = 2, MIN = 3, AVG = 12 };

/* Writes the value with zeros for padding. */
static void put(unsigned char *to, long double value)
{
    value = isnan(value) ? NAN : value;
    memset(to, 0, sizeof value);
    memcpy(to, &value, LDBL_MANT_DIG == 64 ? 10 : sizeof value);
}

void quotient(unsigned char *to, double dividend, double divisor)
{
    put(to, (long double)dividend / divisor);
}

/* Reduces `count` numbers of `parts` parts each: 1 for real ones, 2 for complex. */
void reduce(unsigned char *to, const unsigned char *from, size_t count, size_t parts, int op, unsigned divisor)
{
    long double x[2] = {0}, y[2] = {0};
    size_t size = parts * sizeof *x;
    memcpy(x, from, size);
    for (size_t i = 1; i < count; i++) {
        memcpy(y, from + i * size, size);
        if (op == SUM || op == AVG) {
            x[0] += y[0];
            x[1] += y[1];
        } else if (op == PROD && parts == 2) {
            long double re = x[0] * y[0] - x[1] * y[1];
            x[1] = x[0] * y[1] + x[1] * y[0];
            x[0] = re;
        } else if (op == PROD) {
            x[0] *= y[0];
        } else if (isunordered(x[0], y[0])) {
            x[0] = NAN;
        } else if ((x[0] < y[0] || (x[0] == y[0] && signbit(x[0]))) == (op == MAX)) {
            x[0] = y[0];
        }
    }
    for (size_t part = 0; part < parts; part++)
        put(to + part * sizeof *x, x[part] / divisor);
}

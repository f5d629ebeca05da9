/* The assertion of every C test. */
#ifndef CHECK_H
#define CHECK_H

#include <stdio.h>
#include <unistd.h>

#define FAIL(...)                                   \
    do {                                            \
        printf("FAILED %s:%d: ", __FILE__, __LINE__); \
        printf(__VA_ARGS__);                        \
        printf("\n");                               \
        fflush(stdout);                             \
        _exit(1);                                   \
    } while (0)

#define CHECK(condition)                         \
    do {                                         \
        if (!(condition)) FAIL("%s", #condition); \
    } while (0)

#define CHECK_EQ(actual, expected)                                                           \
    do {                                                                                     \
        long long actual_ = (actual), expected_ = (expected);                                \
        if (actual_ != expected_) FAIL("%s is %lld, not %lld", #actual, actual_, expected_); \
    } while (0)

#define LENGTH(array) ((int)(sizeof(array) / sizeof *(array)))

#endif

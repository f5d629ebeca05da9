# make                                  builds the library and the command
# make test                             runs every test
# make install PREFIX=DIR [DESTDIR=DIR] installs them; FROM=DIR takes an existing build from there

PREFIX ?= /usr/local
CARGO ?= cargo

# Paths reach the shell through the environment, so that any character in them stays text.
# make leaves a leading ~ to the shell, and not every shell expands it in an argument.
home = $(if $(filter ~/%,$(firstword $1)),$(HOME)$(subst ^~,,^$1),$1)
install: export tree = $(call home,$(DESTDIR))$(call home,$(PREFIX))
install: export built = $(or $(FROM),$(or $(CARGO_TARGET_DIR),target)/release)

.PHONY: build test install

# Built together, the library would get the command's features, which link every plugin in.
build:
	$(CARGO) build --release --locked -p tutti-capi
	$(CARGO) build --release --locked -p tutti-cli

# Status 3 means that nothing here can fetch Open MPI. The tests that need it then skip, and say so.
test:
	tools/mpi-bench/fetch-peer openmpi >/dev/null || test $$? = 3
	$(CARGO) test --workspace --locked --no-fail-fast

install: $(if $(FROM),,build)
	install -D "$$built/tutti" "$$tree/bin/tutti"
	ln -sf tutti "$$tree/bin/ucc_info"
	install -D "$$built/libucc.so" "$$tree/lib/libucc.so.1"
	ln -sf libucc.so.1 "$$tree/lib/libucc.so"
	install -d "$$tree/lib/tutti"
	install -D -m 644 -t "$$tree/include" core/capi/include/tutti.h
	install -D -m 644 -t "$$tree/include/ucc/api" core/capi/include/ucc/api/*.h
	install -D -m 644 -t "$$tree/lib/pkgconfig" core/capi/package/ucc.pc
	install -D -m 644 -t "$$tree/lib/cmake/ucc" core/capi/package/*.cmake

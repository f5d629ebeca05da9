# make                                  builds the library and the command
# make test                             runs every test
# make plugins                          builds every component as a plugin, in target/plugins
# make install PREFIX=DIR [DESTDIR=DIR] installs them; FROM=DIR takes an existing build from there

PREFIX ?= /usr/local
CARGO ?= cargo

# Paths reach the shell through the environment, so that any character in them stays text.
# make leaves a leading ~ to the shell, and not every shell expands it in an argument.
home = $(if $(filter ~/%,$(firstword $1)),$(HOME)$(subst ^~,,^$1),$1)
install: export tree = $(call home,$(DESTDIR))$(call home,$(PREFIX))
install: export built = $(or $(FROM),$(or $(CARGO_TARGET_DIR),target)/release)
plugins: export target = $(or $(CARGO_TARGET_DIR),target)

# Puts the bundle $1 in the directory $2, under the name of each component that the crates $3 link.
define name_plugins
	install -D "$1" "$2/bundle"
	for name in $$(sed -nE 's/^tutti-(cl|tl|mc|ec)-([a-z0-9]+).*/\1_\2/p' $(3:%=plugins/%/Cargo.toml)); do \
		ln -f "$2/bundle" "$2/libtutti_$$name.so" || exit; done
	rm "$2/bundle"
endef

.PHONY: build plugins test install

# Without the default features, the library and the command link only the host path, and the bundle the rest.
build:
	$(CARGO) build --release --locked --no-default-features -p tutti-capi -p tutti-cli -p tutti-bundle

plugins:
	$(CARGO) build --release --locked -p tutti-bundle
	$(call name_plugins,$$target/release/libbundle.so,$$target/plugins,builtin extra)

# Status 3 means that nothing here can fetch Open MPI. The tests that need it then skip, and say so.
test:
	tools/mpi-bench/fetch-peer openmpi >/dev/null || test $$? = 3
	$(CARGO) test --workspace --locked --no-fail-fast

install: $(if $(FROM),,build)
	install -D "$$built/tutti" "$$tree/bin/tutti"
	ln -sf tutti "$$tree/bin/ucc_info"
	install -D "$$built/libucc.so" "$$tree/lib/libucc.so.1"
	ln -sf libucc.so.1 "$$tree/lib/libucc.so"
	$(call name_plugins,$$built/libbundle.so,$$tree/lib/tutti,extra)
	install -D -m 644 -t "$$tree/include" core/capi/include/tutti.h plugins/abi/include/tutti_plugin.h
	install -D -m 644 -t "$$tree/include/ucc/api" core/capi/include/ucc/api/*.h
	install -D -m 644 -t "$$tree/lib/pkgconfig" core/capi/package/ucc.pc
	install -D -m 644 -t "$$tree/lib/cmake/ucc" core/capi/package/*.cmake

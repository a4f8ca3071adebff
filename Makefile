# `make` builds the command and the library. docs/development.md lists the other targets.

PREFIX ?= /usr/local
BINDIR ?= $(PREFIX)/bin
LIBDIR ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include
BUILD ?= build
CFLAGS ?= -O2 -g
PYTHON ?= python3
PKG_CONFIG ?= pkg-config

VERSION := $(shell sed -n 's/^.define DT_VERSION "\(.*\)"/\1/p' include/dovetail.h)
SONAME := libdovetail.so.0

# No fused multiply-adds: every machine must round modelled costs alike.
DT_CFLAGS := -std=c11 -D_XOPEN_SOURCE=700 -I. -Iinclude -fPIC -fvisibility=hidden \
	-ffp-contract=off -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wstrict-prototypes \
	-Wmissing-prototypes -Wformat=2
DT_LIBS := -lyajl -lz -lm

objects = $(patsubst %.c,$(BUILD)/obj/%.o,$(wildcard $(addsuffix /*.c,$(1))))
LIBRARY_OBJECTS := $(call objects,core estimator scheduler)
CLI_OBJECTS := $(call objects,cli)
SUPPORT_OBJECTS := $(call objects,tests/support)
TEST_PROGRAMS := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/*/test_*.c))

.PHONY: all test-c clean
.SECONDARY:

all: $(BUILD)/dovetail $(BUILD)/libdovetail.a $(BUILD)/libdovetail.so

$(BUILD)/obj/%.o: %.c
	@mkdir -p $(@D)
	$(CC) $(DT_CFLAGS) $(CPPFLAGS) $(CFLAGS) -MMD -MP -c $< -o $@

$(BUILD)/libdovetail.a: $(LIBRARY_OBJECTS)
	rm -f $@
	$(AR) rcs $@ $^

$(BUILD)/$(SONAME): $(LIBRARY_OBJECTS)
	$(CC) $(CFLAGS) $(LDFLAGS) -shared -Wl,-soname,$(SONAME) $^ $(DT_LIBS) -o $@

$(BUILD)/libdovetail.so: $(BUILD)/$(SONAME)
	ln -sf $(SONAME) $@

$(BUILD)/dovetail: $(CLI_OBJECTS) $(BUILD)/libdovetail.a
	$(CC) $(CFLAGS) $(LDFLAGS) $^ $(DT_LIBS) -o $@

$(BUILD)/tests/%: $(BUILD)/obj/tests/%.o $(SUPPORT_OBJECTS) $(BUILD)/libdovetail.a
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) $(LDFLAGS) $^ $(DT_LIBS) $$($(PKG_CONFIG) --libs check) -o $@

test-c: $(TEST_PROGRAMS)
	@failed=0; for program in $^; do $$program || failed=1; done; exit $$failed

clean:
	rm -rf $(BUILD)

-include $(wildcard $(BUILD)/obj/*/*.d $(BUILD)/obj/*/*/*.d)

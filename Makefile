# `make` builds the command and the library. docs/internals/development.md lists the other targets.

PREFIX ?= /usr/local
BINDIR ?= $(PREFIX)/bin
LIBDIR ?= $(PREFIX)/lib
INCLUDEDIR ?= $(PREFIX)/include
CFLAGS ?= -O2 -g
PYTHON ?= python3
PKG_CONFIG ?= pkg-config
CLANG ?= clang
CLANG_FORMAT ?= clang-format
CLANG_TIDY ?= clang-tidy
FUZZ_SECONDS ?= 60
# Only the command line sets these: conda, for one, puts another BUILD in the environment.
BUILD := build
SHARED := ../shared

VERSION := $(shell sed -n 's/^.define DT_VERSION "\(.*\)"/\1/p' include/dovetail.h)
SONAME := libdovetail.so.0

# No fused multiply-adds: every machine must round modelled costs alike.
DT_CFLAGS := -std=c11 -D_XOPEN_SOURCE=700 -I. -Iinclude -fPIC -fvisibility=hidden \
	-ffp-contract=off -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wstrict-prototypes \
	-Wmissing-prototypes -Wformat=2
DT_LIBS := -lsqlite3 -lyajl -lz -lm -ldl
SANITIZE_CFLAGS := -Og -g1 -DDT_SANITIZE -fsanitize=address,undefined,float-cast-overflow \
	-fno-sanitize-recover=all -fno-omit-frame-pointer

folders = $(sort $(1) $(patsubst %/,%,$(wildcard $(1:=/*/) $(1:=/*/*/))))
PLUGIN_FOLDERS := executor/host executor/cuda profiles/collector
LIBRARY_FOLDERS := $(filter-out $(PLUGIN_FOLDERS),\
	$(call folders,core profiles estimator scheduler executor api))
CLI_FOLDERS := $(call folders,cli)
C_FOLDERS := include $(LIBRARY_FOLDERS) $(CLI_FOLDERS) examples scripts/fit tests/*
C_SOURCES := $(wildcard $(C_FOLDERS:=/*.c))
C_HEADERS := $(wildcard $(C_FOLDERS:=/*.h))

objects = $(patsubst %.c,$(BUILD)/obj/%.o,$(wildcard $(addsuffix /*.c,$(1))))
LIBRARY_OBJECTS := $(call objects,$(LIBRARY_FOLDERS))
CLI_OBJECTS := $(call objects,$(CLI_FOLDERS))
SUPPORT_OBJECTS := $(call objects,tests/support)
ALL_OBJECTS := $(call objects,$(C_FOLDERS))
TEST_PROGRAMS := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/*/test_*.c))
FUZZ_RUNS := $(patsubst tests/fuzz/fuzz_%.c,fuzz-%,$(wildcard tests/fuzz/fuzz_*.c))
BENCH := $(filter-out _%,$(basename $(notdir $(wildcard tests/bench/*.py))))
TIDY_RUNS := $(C_SOURCES:%=tidy/%)

space := $(subst x, ,x)
quote = '$(subst ','\'',$(1))'
fail = { echo $(call quote,$(1)) >&2; exit 1; }

.PHONY: all objects install uninstall test test-c sanitize lint lint-layout lint-format \
	lint-python lint-shell format fuzzers fuzz bench clean $(FUZZ_RUNS) $(TIDY_RUNS)
.SECONDARY: $(ALL_OBJECTS)
.DELETE_ON_ERROR:

# Building

all: $(BUILD)/dovetail $(BUILD)/libdovetail.a $(BUILD)/libdovetail.so

objects: $(ALL_OBJECTS)

need_header = $(CC) $(CPPFLAGS) $(CFLAGS) -E -include $(1) -x c /dev/null >/dev/null 2>&1 || \
	$(call fail,$(CC) cannot include $(1): install $(2) (Debian or Ubuntu) or $(3) (Fedora))

$(BUILD)/obj/library-headers-found:
	@$(call need_header,stdio.h,build-essential,gcc)
	@$(call need_header,yajl/yajl_parse.h,libyajl-dev,yajl-devel)
	@$(call need_header,zlib.h,zlib1g-dev,zlib-devel)
	@$(call need_header,sqlite3.h,libsqlite3-dev,sqlite-devel)
	@mkdir -p $(@D) && touch $@

$(BUILD)/obj/test-headers-found: | $(BUILD)/obj/library-headers-found
	@$(call need_header,check.h,check,check-devel)
	@touch $@

$(SUPPORT_OBJECTS) $(TEST_PROGRAMS:$(BUILD)/%=$(BUILD)/obj/%.o): | $(BUILD)/obj/test-headers-found

$(BUILD)/obj/%.o: %.c | $(BUILD)/obj/library-headers-found
	@mkdir -p $(@D)
	$(CC) $(DT_CFLAGS) $(CPPFLAGS) $(CFLAGS) -MMD -MP -c $< -o $@

# Files in different folders may share a name, so members are appended and never replaced.
$(BUILD)/libdovetail.a: $(LIBRARY_OBJECTS)
	rm -f $@
	$(AR) qcs $@ $^

$(BUILD)/$(SONAME) $(BUILD)/wheel/libdovetail.so: $(LIBRARY_OBJECTS)
	$(CC) $(CFLAGS) $(LDFLAGS) -shared -Wl,-soname,$(SONAME) $^ $(DT_LIBS) -o $@

$(BUILD)/libdovetail.so: $(BUILD)/$(SONAME)
	ln -sf $(SONAME) $@

$(BUILD)/dovetail $(BUILD)/wheel/dovetail: $(CLI_OBJECTS) $(BUILD)/libdovetail.a
	$(CC) $(CFLAGS) $(LDFLAGS) $^ $(DT_LIBS) -o $@

# setup.py links the same objects again, with the libraries that a wheel is to carry.
$(BUILD)/wheel/%: private DT_LIBS = $(WHEEL_LIBS)

include cli/report/page/page.mk

clean:
	rm -rf $(BUILD)

# Plug-ins. Each fragment adds its own to `all` where its toolkit is found.

include executor/plugins.mk $(sort $(wildcard executor/*/*.mk profiles/*/*.mk tests/*/*.mk))

# Installing

staged = $(call quote,$(DESTDIR)$(1))
need_absolute = case $(call quote,$($(1))) in /*) ;; \
	*) $(call fail,$(1) must be an absolute path but is $($(1)));; esac
# pkg-config splits values as a shell does; sed then needs its own escapes on top.
pc_escape = $(subst $(space),\$(space),$(subst ',\',$(1)))
sed_escape = $(subst |,\|,$(subst &,\&,$(subst \,\\,$(1))))
fill_path = -e $(call quote,s|@$(1)@|$(call sed_escape,$(call pc_escape,$($(1))))|)
# yajl calls its static library yajl_s, and not every system ships it.
STATIC_YAJL = $(if $(filter /%,$(shell $(CC) -print-file-name=libyajl_s.a)),-lyajl_s,-lyajl)

install: all
	@$(foreach name,PREFIX BINDIR LIBDIR INCLUDEDIR,$(call need_absolute,$(name));)
	umask 022 && mkdir -p $(call staged,$(BINDIR)) $(call staged,$(INCLUDEDIR)) \
		$(call staged,$(LIBDIR)/pkgconfig)
	install -m 755 $(BUILD)/dovetail $(call staged,$(BINDIR))
	install -m 644 include/dovetail.h $(call staged,$(INCLUDEDIR))
	install -m 644 $(BUILD)/libdovetail.a $(call staged,$(LIBDIR))
	install -m 755 $(BUILD)/$(SONAME) $(call staged,$(LIBDIR))
	ln -sf $(SONAME) $(call staged,$(LIBDIR)/libdovetail.so)
	sed $(foreach name,PREFIX LIBDIR INCLUDEDIR,$(call fill_path,$(name))) \
		-e 's|@VERSION@|$(VERSION)|' -e 's|@LIBS@|$(DT_LIBS:-lyajl=$(STATIC_YAJL))|' \
		dovetail.pc.in >$(call staged,$(LIBDIR)/pkgconfig/dovetail.pc)
	chmod 644 $(call staged,$(LIBDIR)/pkgconfig/dovetail.pc)

uninstall:
	rm -f $(call staged,$(BINDIR)/dovetail) $(call staged,$(INCLUDEDIR)/dovetail.h) \
		$(foreach file,libdovetail.a libdovetail.so $(SONAME) pkgconfig/dovetail.pc,\
		$(call staged,$(LIBDIR)/$(file)))

# Testing

python = $(call quote,$(PYTHON)) -B
need_module = $(python) -c 'import $(1)' 2>/dev/null || \
	$(call fail,$(PYTHON) has no $(1): pip install -r scripts/requirements-$(2).txt)
# A file's tests stay together, since many share a fixture that takes long.
in_parallel = $$($(python) -c 'import xdist' 2>/dev/null && \
	echo --numprocesses=auto --maxprocesses=4 --dist=loadfile)
pytest = DOVETAIL=$(call quote,$(abspath $(1))/dovetail) $(call quote,$(PYTHON)) -m pytest \
	$(in_parallel)

$(TEST_PROGRAMS): $(BUILD)/%: $(BUILD)/obj/%.o $(SUPPORT_OBJECTS) $(BUILD)/libdovetail.a
	@mkdir -p $(@D)
	$(CC) $(CFLAGS) $(LDFLAGS) -pthread $^ $(DT_LIBS) $$($(PKG_CONFIG) --libs check) -o $@

test-c: $(TEST_PROGRAMS)
	@printf '%s\n' $(TEST_PROGRAMS) | xargs -P "$$(nproc)" -n 1 sh -c '"$$0" || exit 1'

test: all test-c
	@$(call need_module,pytest,test)
	$(call pytest,$(BUILD)) tests

# A sanitizer exits with 1 by default, which a test would take for a refusal of bad input.
sanitize: export ASAN_OPTIONS := exitcode=99:detect_stack_use_after_return=1:handle_sigill=1
sanitize: export UBSAN_OPTIONS := exitcode=99:print_stacktrace=1
sanitize:
	@$(call need_module,pytest,test)
	$(MAKE) BUILD=$(BUILD)/sanitize CFLAGS='$(SANITIZE_CFLAGS) $(MORE_SANITIZE_CFLAGS)' \
		$(BUILD)/sanitize/dovetail test-c
	$(call pytest,$(BUILD)/sanitize) -m 'not slow' tests/cli

bench: export DOVETAIL_DB := none
bench: all
	@test -d $(call quote,$(SHARED)/referee) || $(call fail,$(SHARED) does not hold the benchmark \
		data: set SHARED to the folder that holds referee/ and the data beside it)
	@failed=0; for name in $(BENCH); do echo "== $$name"; \
		$(python) tests/bench/$$name.py $(call quote,$(SHARED)) $(BUILD)/dovetail || failed=1; \
	done; exit $$failed

# Fuzzing

$(BUILD)/fuzz_%: $(BUILD)/obj/tests/fuzz/fuzz_%.o $(BUILD)/obj/tests/fuzz/harness.o \
		$(BUILD)/libdovetail.a
	$(CC) $(CFLAGS) $(LDFLAGS) -fsanitize=fuzzer $^ $(DT_LIBS) -o $@

fuzzers:
	$(MAKE) BUILD=$(BUILD)/fuzz CC=$(CLANG) CFLAGS='$(SANITIZE_CFLAGS) -fsanitize=fuzzer-no-link' \
		$(FUZZ_RUNS:fuzz-%=$(BUILD)/fuzz/fuzz_%)

fuzz: $(FUZZ_RUNS)

$(FUZZ_RUNS): fuzz-%: fuzzers
	@mkdir -p $(BUILD)/fuzz/corpus/$*
	$(BUILD)/fuzz/fuzz_$* -max_total_time=$(FUZZ_SECONDS) -timeout=10 -print_final_stats=1 \
		-max_len=2048 -len_control=0 \
		-dict=tests/fuzz/words.dict -artifact_prefix=$(BUILD)/fuzz/$*- \
		$(BUILD)/fuzz/corpus/$* $(wildcard tests/fuzz/seeds/$*)

# Style

lint: lint-layout lint-format lint-python lint-shell $(TIDY_RUNS)

lint-layout:
	@$(python) scripts/check_layout.py

lint-format:
	@$(CLANG_FORMAT) --dry-run --Werror $(C_SOURCES) $(C_HEADERS) $(FORMATTED)

lint-python:
	@$(foreach module,ruff mypy,$(call need_module,$(module),lint);)
	$(python) -m ruff check .
	$(python) -m ruff format --check .
	$(python) -m mypy

lint-shell:
	shellcheck -x .ci/run scripts/check-wheel scripts/demo scripts/test \
		tests/python/compiler/clang++

$(TIDY_RUNS): tidy/%:
	$(CLANG_TIDY) --quiet $* -- $(DT_CFLAGS) $(CPPFLAGS) -fno-caret-diagnostics

format:
	@$(CLANG_FORMAT) -i $(C_SOURCES) $(C_HEADERS) $(FORMATTED)
	$(python) -m ruff format .

-include $(wildcard $(ALL_OBJECTS:.o=.d))

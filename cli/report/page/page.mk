# The report's HTML, CSS and JavaScript go into the command as arrays of bytes.

page_scripts = $(addprefix cli/report/page/,text.js tracks.js painter.js chart.js $(1) start.js)
PAGE_SCRIPTS := $(call page_scripts,timeline.js memory.js pipeline.js exposed.js sections.js main.js)
EXPLAIN_SCRIPTS := $(call page_scripts,explain.js)

embed = echo 'const unsigned char $(1)[] = {' && cat $(2) | od -An -v -tu1 | \
	sed 's/[0-9][0-9]*/&,/g' && echo '0};'

$(BUILD)/obj/cli/report/page/files.c: cli/report/page/page.html cli/report/page/page.css \
		$(PAGE_SCRIPTS) $(EXPLAIN_SCRIPTS)
	@mkdir -p $(@D)
	@{ $(call embed,page_template,cli/report/page/page.html) && \
		$(call embed,page_style,cli/report/page/page.css) && \
		$(call embed,explain_script,$(EXPLAIN_SCRIPTS)) && \
		$(call embed,page_script,$(PAGE_SCRIPTS)); } >$@

$(BUILD)/obj/cli/report/page/files.o: $(BUILD)/obj/cli/report/page/files.c
	$(CC) $(CPPFLAGS) $(CFLAGS) -fPIC -c $< -o $@

$(BUILD)/dovetail $(BUILD)/wheel/dovetail: $(BUILD)/obj/cli/report/page/files.o

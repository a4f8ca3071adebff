// Starts a page. The script before this one defines its class, Page.

// A section without content is left out.
function addSection(id, name, heading, content) {
  if (!content) return;
  document.querySelector("main").append(withAttributes(el("section", heading, content), { id }));
  document.getElementById("links").append(withAttributes(el("a", name), { href: `#${id}` }));
}

function offerThemes() {
  const prefersDark = matchMedia("(prefers-color-scheme: dark)");
  const settings = document.documentElement.dataset;
  const announce = () => dispatchEvent(new Event("themechange"));
  prefersDark.addEventListener("change", announce);
  document.getElementById("theme").onclick = () => {
    const isDark = settings.theme ? settings.theme === "dark" : prefersDark.matches;
    settings.theme = isDark ? "light" : "dark";
    announce();
  };
}

function offerSearchKey(input) {
  addEventListener("keydown", event => {
    if (event.key !== "/" || event.target === input || event.ctrlKey || event.metaKey) return;
    event.preventDefault();
    input.focus();
  });
}

// Resolves to the Page, which the tests and the benchmark use.
const ready = readData().then(data => {
  const page = new Page(data);
  offerThemes();
  offerSearchKey(page.timeline.input);
  document.getElementById(location.hash.slice(1))?.scrollIntoView();
  return page;
});
ready.catch(error => document.querySelector("main").append(
  el("p.bad", "The charts and tables could not be shown. ",
    `The file may be damaged, or the browser too old (${error}).`)));

// Small behaviours that markup asks for with data- attributes.

function on(type, selector, handle) {
  document.addEventListener(type, (event) => {
    const element = event.target.closest?.(selector);
    if (element) handle(element, event);
  });
}

on("click", "[data-copy]", async (button) => {
  const source = document.getElementById(button.dataset.copy);
  if (navigator.clipboard) {
    await navigator.clipboard.writeText(source.textContent);
  } else {
    // Plain HTTP to another host has no clipboard API.
    getSelection().selectAllChildren(source);
    document.execCommand("copy");
  }
  button.classList.add("is-copied");
  setTimeout(() => button.classList.remove("is-copied"), 1500);
});

on("click", "[data-toggle-theme]", () => {
  const root = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  const wanted = (root.dataset.theme === "auto" ? system : root.dataset.theme) === "dark" ? "light" : "dark";
  root.dataset.theme = wanted === system ? "auto" : wanted;
  localStorage.setItem("theme", root.dataset.theme);
});

on("change", "[data-submit-on-change] :is(select, [type=checkbox])", (field) => field.form.requestSubmit());

on("change", "[data-tick-all]", (all) => {
  for (const box of all.form.elements) if (box.name === all.dataset.tickAll) box.checked = all.checked;
});

on("pointermove", "body", (_, event) => {
  const tip = document.getElementById("tip");
  const text = event.target.closest("[data-tip]")?.dataset.tip;
  tip.hidden = !text;
  if (!text) return;
  tip.textContent = text;
  tip.style.left = `${Math.min(event.clientX + 14, innerWidth - tip.offsetWidth - 20)}px`;
  tip.style.top = `${Math.min(event.clientY + 14, innerHeight - tip.offsetHeight - 8)}px`;
});

document.addEventListener("keydown", (event) => {
  const search = document.querySelector("[type=search]");
  if (event.key === "/" && search && !event.target.matches("input, textarea, select")) {
    event.preventDefault();
    search.focus();
  }
});

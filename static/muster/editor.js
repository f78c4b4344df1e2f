// The spec editor: numbers its lines, marks those with problems, and takes a file in place of typing.

const source = document.getElementById("source");
const lines = source.parentElement.insertBefore(document.createElement("ol"), source);
const MOST_BYTES = 1 << 20;
lines.ariaHidden = "true";

function drawLines() {
  const items = source.value.split("\n").map((text) => Object.assign(document.createElement("li"), { textContent: text }));
  lines.replaceChildren();
  for (const item of items) lines.append(item);
}

function markProblems() {
  drawLines();
  for (const problem of document.querySelectorAll("#verdict [data-line]")) {
    const line = lines.children[problem.dataset.line - 1] ?? lines.lastElementChild;
    line.dataset.problem ??= problem.dataset.message;
  }
}

function goTo(number) {
  const before = source.value.split("\n").slice(0, number);
  const end = before.join("\n").length;
  source.focus();
  source.setSelectionRange(end - before.at(-1).trimStart().length, end);
}

async function textOf(file) {
  if (file.size > MOST_BYTES) throw new Error("is larger than the limit of 1 MiB");
  const bytes = new Uint8Array(await file.arrayBuffer());
  const encoding = { 0xff: "utf-16le", 0xfe: "utf-16be" }[bytes[0]] ?? "utf-8";
  try {
    return new TextDecoder(encoding, { fatal: true }).decode(bytes);
  } catch {
    throw new Error("is not text in UTF-8 or UTF-16");
  }
}

async function open(file) {
  const refusal = document.getElementById("unreadable");
  try {
    source.value = await textOf(file);
    source.dispatchEvent(new Event("input", { bubbles: true }));
    refusal.hidden = true;
  } catch (error) {
    refusal.textContent = `${file.name} ${error.message}.`;
    refusal.hidden = false;
  }
}

source.addEventListener("input", drawLines);
source.addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  open(event.dataTransfer.files[0]);
});
document.getElementById("upload").addEventListener("change", async ({ target }) => {
  if (target.files.length) await open(target.files[0]);
  target.value = ""; // so that the same file can be chosen again once it is mended
});
document.addEventListener("htmx:afterSwap", markProblems);
document.addEventListener("click", ({ target }) => {
  const problem = target.closest("[data-line]");
  if (problem) goTo(Number(problem.dataset.line));
});
markProblems();

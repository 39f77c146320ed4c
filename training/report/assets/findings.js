// What a check of a snapshot's health has found: [{name, cures: [{advice, command}]}].

const FINDINGS = {
  collapse: { label: "Collapse", words: "the generated images are too much alike" },
  copies: { label: "Copies", words: "the generator reproduces training images" },
  leak: { label: "Leak", words: "augmentations show in the generated images" },
};

const findingBadge = (name) => html("span", { class: "badge caution" }, FINDINGS[name].label);

function commandBox(command) {
  const code = html("code", {}, command);
  const button = html("button", { type: "button", class: "push" }, "Copy command");
  button.onclick = () => {
    getSelection().selectAllChildren(code);
    // Unlike navigator.clipboard, this also works in a page that a rig serves over plain HTTP.
    if (document.execCommand("copy")) button.textContent = "Copied";
  };
  button.onblur = () => (button.textContent = "Copy command");
  return html("div", { class: "command" }, code, button);
}

function findingNotice({ name, cures }) {
  const { label, words } = FINDINGS[name];
  const parts = cures.flatMap(({ advice, command }) => [html("p", {}, advice), command && commandBox(command)]);
  // A run gives no cure for what it finds in its first steps.
  if (!cures.length) parts.push(html("p", {}, "That is common this early, and often passes with more training."));
  return html("div", { class: "notice finding" }, html("h3", {}, `${label}: ${words}`), ...parts);
}

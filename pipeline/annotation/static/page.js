import { createElement, renderStatistics } from "./stats.js";

const RANK_NAMES = ["Best", "2nd", "3rd", "4th", "5th", "6th"];
const RETRY_INTERVAL_MS = 1000;
const POLL_INTERVAL_MS = 1000;

const $ = (id) => document.getElementById(id);
const sleep = (milliseconds) => new Promise((resolve) => setTimeout(resolve, milliseconds));
// `crypto.randomUUID` is unavailable over plain HTTP on a non-loopback host.
const createId = () => Array.from(crypto.getRandomValues(new Uint32Array(4)), (part) => part.toString(36)).join("-");

if (location.hash) {
  localStorage.token = decodeURIComponent(location.hash.slice(1));
  history.replaceState(null, "", location.pathname);
}

let project; // The response of /api/project.
let view; // The latest `PageView` (queue.py).
let annotator; // Per tab, because the display order of the responses depends on it.
let draft; // The label being edited. `tieGroups` holds arrays of tied response indices, best first.
let isRequestPending = false;
const draftsByTask = new Map(); // Preserves the draft of the current task across an undo.

function showStatus(text, isError = false) {
  $("status").textContent = text;
  $("status").className = isError ? "error" : "";
}

// Retries network errors and 5xx responses, and returns undefined for a 4xx. A label's ID makes its retry idempotent.
async function callApi(path, body) {
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${localStorage.token ?? ""}` };
  const request = { method: body ? "POST" : "GET", headers, body: JSON.stringify(body) };
  for (;;) {
    let errorMessage = "The server is unreachable.";
    try {
      const response = await fetch(`api/${path}`, request);
      const result = await response.json();
      if (response.ok) return result;
      if (response.status < 500) return showStatus(result.error, true);
      errorMessage = result.error;
    } catch {}
    showStatus(`${errorMessage} ${path === "label" ? "Not saved yet; retrying." : "Retrying."}`, true);
    await sleep(RETRY_INTERVAL_MS);
  }
}

// Posts `body`, and renders the view that the server returns. A null `successMessage` leaves the status unchanged.
async function updateView(path, body, successMessage = "") {
  if (isRequestPending) return;
  if (view?.task) draftsByTask.set(draft.taskId, { ...draft, written: $("written").value });
  isRequestPending = true;
  const result = await callApi(path, { annotator, ...body });
  isRequestPending = false;
  if (!result) return;
  if (successMessage !== null) showStatus(successMessage);
  view = result;
  // After an undo the ranking is then empty, so a number key ranks its response instead of unranking it.
  if (path === "label") draftsByTask.delete(body.task);
  const taskId = view.task?.id;
  draft = draftsByTask.get(taskId) ?? { taskId, tieGroups: [], allBad: false, written: view.written ?? "" };
  draft.id = createId();
  draft.startTime = performance.now();
  renderView();
  if (successMessage && !$("stats").hidden) refreshStatistics();
}

async function refreshStatistics() {
  const statistics = await callApi("stats");
  if (statistics) $("stats").replaceChildren(...renderStatistics(statistics));
}

function renderText(...children) {
  return Object.assign(createElement("div", "text", ...children), { dir: "auto" });
}

function renderTurn({ role, content }) {
  const title = createElement("div", "role", project.format === "text" ? "prompt" : role);
  return createElement("div", `turn ${role}`, title, renderText(content));
}

function renderResponse(response, index) {
  // A text completion continues its prompt, so the end of the prompt is shown before it.
  const prompt = project.format === "text" ? view.task.turns.at(-1).content : "";
  const promptSuffix = createElement("span", "prompt-suffix", prompt.replace(/^[^]+?\s(?=[^]{60}$)/, "..."));
  const heading = createElement("div", "heading", createElement("kbd", "", index + 1), createElement("span", "rank"));
  const text = renderText(promptSuffix, createElement("span", "content", response));
  const card = createElement("div", "response", heading, text);
  card.role = "button";
  card.addEventListener("mousedown", (event) => {
    if (event.shiftKey) event.preventDefault(); // Shift+click would otherwise select text.
  });
  card.addEventListener("click", (event) => {
    if (getSelection().isCollapsed) toggleRank(index, event.shiftKey);
  });
  return card;
}

function renderView() {
  const { task } = view;
  $("round").textContent = project.is_comparison ? "Which response is better?" : `Round ${view.round}`;
  $("progress-bar").max = view.target_label_count || 1;
  $("progress-bar").value = view.label_count;
  $("progress").textContent = `${view.label_count} of ${view.target_label_count} (your total: ${view.annotator_label_count})`;
  $("task").hidden = !task;
  $("empty-queue").hidden = Boolean(task);
  $("empty-queue").textContent = view.has_task_generator
    ? "Sampling responses. The next task loads automatically."
    : "The queue is empty. If another annotator's lease expires, that task loads automatically.";
  $("written").value = draft.written;
  $("editor").hidden = !draft.written;
  document.activeElement?.blur();
  if (task) {
    $("turns").replaceChildren(...task.turns.map(renderTurn));
    $("responses").replaceChildren(...task.responses.map(renderResponse));
    document.querySelector("main").scrollTop = 0;
  }
  renderDraft();
}

// Returns the 1-based rank of each displayed response. Unranked responses tie for last.
function getRanks() {
  return view.task.responses.map((_, index) => {
    const groupIndex = draft.tieGroups.findIndex((group) => group.includes(index));
    return (groupIndex === -1 ? draft.tieGroups.length : groupIndex) + 1;
  });
}

function renderDraft() {
  for (const id of ["skip", "write", "all-bad", "tie", "submit"]) $(id).disabled = !view.task;
  $("undo").disabled = !view.last_label_id;
  if (!view.task) return;
  const ranks = getRanks();
  const isAllTied = draft.tieGroups.length > 0 && ranks.every((rank) => rank === 1);
  ranks.forEach((rank, index) => {
    const card = $("responses").children[index];
    const isRanked = rank <= draft.tieGroups.length;
    const isTied = ranks.filter((otherRank) => otherRank === rank).length > 1;
    const rankName = isAllTied ? "Tie" : `${isRanked ? RANK_NAMES[rank - 1] : "Last"}${isTied ? ", tied" : ""}`;
    card.ariaPressed = isRanked;
    card.classList.toggle("best", isRanked && rank === 1 && !isAllTied && !draft.allBad);
    card.querySelector(".rank").textContent = draft.tieGroups.length ? rankName : "";
  });
  $("task").classList.toggle("all-bad", draft.allBad);
  $("all-bad").ariaPressed = draft.allBad;
  $("tie").ariaPressed = isAllTied;
}

function editDraft(applyEdit) {
  if (isRequestPending || !view?.task) return;
  showStatus("");
  applyEdit();
  renderDraft();
}

function toggleRank(index, tieWithPrevious) {
  editDraft(() => {
    if (index >= view.task.responses.length) return;
    if (draft.tieGroups.flat().includes(index)) {
      const groups = draft.tieGroups.map((group) => group.filter((member) => member !== index));
      draft.tieGroups = groups.filter((group) => group.length);
    } else if (tieWithPrevious && draft.tieGroups.length) {
      draft.tieGroups.at(-1).push(index);
    } else {
      draft.tieGroups.push([index]);
    }
  });
}

function submitDraft(isSkip) {
  if (isRequestPending || !view?.task) return;
  draft.written = $("written").value;
  const isEmpty = !draft.tieGroups.length && !draft.allBad && !draft.written.trim();
  if (isEmpty && !isSkip) return showStatus("Rank at least one response: press its number.", true);
  const submission = {
    id: draft.id,
    task: draft.taskId,
    ranks: isSkip ? null : getRanks(),
    all_bad: draft.allBad,
    written: draft.written,
    seconds: (performance.now() - draft.startTime) / 1000,
  };
  updateView("label", submission, isSkip ? "Skipped." : "Saved.");
}

function undoLastLabel() {
  if (view?.last_label_id) updateView("undo", { label: view.last_label_id }, "Undone.");
}

function openEditor() {
  if (project.is_comparison) return;
  editDraft(() => {
    $("editor").hidden = false;
    $("written").focus();
  });
}

function toggleStatistics() {
  $("stats").hidden = !$("stats").hidden;
  if (!$("stats").hidden) refreshStatistics();
}

function showSignIn() {
  $("name").value = annotator ?? "";
  $("sign-in").hidden = false;
  $("name").focus();
}

function startSession() {
  annotator = localStorage.annotator;
  $("annotator").textContent = annotator;
  $("sign-in").hidden = true;
  view = undefined;
  draftsByTask.clear();
  updateView("next", {});
}

// Keyed by the ID of each action's button.
const ACTIONS = {
  submit: () => submitDraft(false),
  skip: () => submitDraft(true),
  undo: undoLastLabel,
  "all-bad": () => editDraft(() => (draft.allBad = !draft.allBad)),
  tie: () => editDraft(() => (draft.tieGroups = $("tie").ariaPressed === "true" ? [] : [[...view.task.responses.keys()]])),
  write: openEditor,
  annotator: showSignIn,
  "toggle-guidelines": () => ($("guidelines").hidden = !$("guidelines").hidden),
  "toggle-stats": toggleStatistics,
};
const SHORTCUTS = { enter: "submit", s: "skip", u: "undo", b: "all-bad", t: "tie", w: "write", g: "toggle-guidelines", i: "toggle-stats" };

for (const [id, action] of Object.entries(ACTIONS)) {
  $(id).addEventListener("click", (event) => {
    if (event.detail) $(id).blur(); // After a mouse click, Enter must submit instead of activating this button again.
    action();
  });
}

document.addEventListener("keydown", (event) => {
  const hasModifier = event.ctrlKey || event.metaKey || event.altKey;
  if (event.target === $("written")) {
    if (event.key === "Escape") $("written").blur();
    if (event.key === "Enter" && hasModifier) submitDraft(false);
    return;
  }
  if (event.target === $("name") && event.key === "Escape" && annotator) $("sign-in").hidden = true;
  const isHandledByTarget = event.target.closest("form") || (event.key === "Enter" && event.target.closest("button"));
  if (hasModifier || event.repeat || isHandledByTarget) return;
  const digit = /^(?:Digit|Numpad)([1-6])$/.exec(event.code); // `event.key` depends on Shift and the keyboard layout.
  const action = ACTIONS[SHORTCUTS[event.key.toLowerCase()]];
  if (digit) toggleRank(digit[1] - 1, event.shiftKey);
  else if (event.key === "Escape") editDraft(() => Object.assign(draft, { tieGroups: [], allBad: false }));
  else if (action) action();
  else return;
  event.preventDefault();
});

$("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  if (isRequestPending || !$("name").value.trim()) return;
  localStorage.annotator = $("name").value.trim();
  $("guidelines").hidden = false;
  startSession();
});

addEventListener("beforeunload", (event) => {
  if (isRequestPending && view?.task) event.preventDefault();
});

project = await callApi("project");
if (project) {
  $("guidelines-text").textContent = project.guidelines ?? "Rank the responses by how much you would want to receive them.";
  $("write").hidden = project.is_comparison;
  if (localStorage.annotator) startSession();
  else showSignIn();
  setInterval(() => {
    if (view && !view.task && $("sign-in").hidden) updateView("next", {}, null);
  }, POLL_INTERVAL_MS);
}

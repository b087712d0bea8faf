const PAGE_SIZE = 10;
const queryInput = document.getElementById("query");
const outcomeSelect = document.getElementById("outcome");
const moreButton = document.getElementById("more");
const countLabel = document.getElementById("count");
const examples = Array.from(document.querySelectorAll(".example"), (element) => ({
  element,
  text: Array.from(element.querySelectorAll(".text"), (block) => block.textContent).join("\n").toLowerCase(),
}));
let visibleLimit;

// Show the first `limit` examples that match the query and the outcome.
function showExamples(limit) {
  visibleLimit = limit;
  const query = queryInput.value.trim().toLowerCase();
  let matchCount = 0;
  for (const { element, text } of examples) {
    const isMatch = text.includes(query) && (!outcomeSelect.value || element.dataset.outcome === outcomeSelect.value);
    if (isMatch) matchCount += 1;
    element.hidden = !isMatch || matchCount > limit;
  }
  countLabel.textContent = `${Math.min(matchCount, limit)} of ${matchCount} shown`;
  moreButton.hidden = matchCount <= limit;
}

queryInput.addEventListener("input", () => showExamples(PAGE_SIZE));
outcomeSelect.addEventListener("input", () => showExamples(PAGE_SIZE));
moreButton.addEventListener("click", () => showExamples(visibleLimit + 5 * PAGE_SIZE));
document.getElementById("controls").hidden = false;
showExamples(PAGE_SIZE);

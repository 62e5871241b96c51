
// An option stays on one line, since a break after its dashes reads as a space.
function setSnippet(pre, text) {
  const unbroken = (option) => Object.assign(document.createElement("span"), { textContent: option });
  pre.replaceChildren(...text.split(/( --?[a-z][a-z-]{0,20})/).flatMap((part, k) => (k % 2 ? [" ", unbroken(part.slice(1))] : part)));
}

function setUpCopying(snippet) {
  const [text, button] = snippet.children;
  setSnippet(text, text.textContent);
  button.addEventListener("click", async () => {
    try {
      await navigator.clipboard.writeText(text.textContent);
      button.textContent = "Copied";
    } catch {
      getSelection().selectAllChildren(text); // a page served over plain HTTP has no clipboard
      button.textContent = "Selected";
    }
    setTimeout(() => (button.textContent = "Copy"), 1500);
  });
}

// A link to an episode opens it, or, if it is not on this page, puts its id in the command that shows it.
function followLink(event) {
  const id = event.target.closest("a[data-id]")?.dataset.id;
  const episode = document.getElementById(`episode-${id}`);
  if (episode) episode.open = true;
  else if (id) offerCommand(id);
}

document.documentElement.classList.add("has-scripts");
document.querySelectorAll(".episode").forEach(setUpEpisode);
document.querySelectorAll(".sortable").forEach(setUpSorting);
document.querySelectorAll("#table").forEach(setUpFilter);
document.querySelectorAll("#dots").forEach(setUpDots);
document.querySelectorAll(".snippet").forEach(setUpCopying);
document.addEventListener("click", followLink);
document.getElementById(location.hash.slice(1))?.closest(".episode")?.setAttribute("open", "");
if (matchMedia("(min-width: 761px)").matches) document.querySelectorAll(".fields details").forEach((field) => (field.open = true));


// A click on a heading sorts by its column, and a second click reverses that. What is not a number goes last.
function setUpSorting(table) {
  const headings = [...table.tHead.rows[0].cells];
  headings.forEach((heading, column) => {
    heading.addEventListener("click", () => {
      const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
      for (const other of headings) other.removeAttribute("aria-sort");
      heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
      const text = (row) => row.cells[column].textContent;
      const number = (row) => Number(text(row).replaceAll(",", "").replace("inf", "Infinity"));
      const byNumber = (a, b) => isNaN(number(a)) - isNaN(number(b)) || sign * (number(a) - number(b));
      const byText = (a, b) => sign * collator.compare(text(a), text(b));
      const body = table.tBodies[0];
      body.append(...[...body.rows].sort(heading.matches(".right") ? byNumber : byText));
    });
  });
}
const collator = new Intl.Collator(undefined, { numeric: true });

// A whole number finds the episode with that id. Otherwise a row must have every word.
function setUpFilter(section) {
  const input = section.querySelector("input");
  const output = section.querySelector("output");
  const total = output.textContent;
  const rows = [...section.querySelector("tbody").rows];
  const texts = rows.map((row) => [...row.cells].map((cell) => cell.textContent).join(" ").toLowerCase());
  input.addEventListener("input", () => {
    const query = input.value.trim().toLowerCase();
    const isId = /^\d+$/.test(query);
    const matches = (text) => (isId ? text.startsWith(`${BigInt(query)} `) : query.split(/\s+/).every((word) => text.includes(word)));
    rows.forEach((row, k) => (row.hidden = !matches(texts[k])));
    const found = rows.filter((row) => !row.hidden).length;
    output.textContent = query ? `${found.toLocaleString("en")} of ${total}` : total;
    if (isId && (found || !section.hasAttribute("data-complete"))) offerCommand(BigInt(query));
  });
}

function offerCommand(id) {
  const command = document.querySelector("#other pre");
  if (command) setSnippet(command, command.textContent.replace(/\d+(?= -o \S+$)/, id));
}

// The dot nearest to the pointer, or the one reached with the arrow keys, is named below the plot.
function setUpDots(figure) {
  const plot = figure.querySelector(".plot");
  const dots = [...figure.querySelectorAll("circle")];
  const link = figure.querySelector(".named a");
  let current = -1;

  function pick(k) {
    dots[current]?.classList.remove("picked");
    current = Math.min(Math.max(k, 0), dots.length - 1);
    const dot = dots[current];
    dot.classList.add("picked");
    link.textContent = dot.textContent;
    link.dataset.id = dot.dataset.id;
    link.href = document.getElementById(`episode-${dot.dataset.id}`) ? `#episode-${dot.dataset.id}` : "#other";
  }

  function pickNearest(event) {
    const box = plot.getBoundingClientRect();
    const distance = (dot) => Math.hypot(box.left + dot.cx.baseVal.value - event.clientX, box.top + dot.cy.baseVal.value - event.clientY);
    const distances = dots.map(distance);
    pick(distances.indexOf(Math.min(...distances)));
  }

  let isHeld = false; // after a click, so that the mouse can travel to the link
  onScrub(plot, (event) => {
    isHeld = true;
    pickNearest(event);
  });
  plot.addEventListener("pointerenter", () => (isHeld = false));
  plot.addEventListener("pointermove", (event) => event.pointerType === "mouse" && !isHeld && pickNearest(event));
  plot.addEventListener("keydown", (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (move) pick(current + move);
  });
}

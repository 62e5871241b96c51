
// Each episode has one time. The slider, the plots, the arrow keys and the play button set it, and all else shows it.
function setUpEpisode(episode) {
  const [rows, firstT, fps] = ["rows", "firstT", "fps"].map((key) => Number(episode.dataset[key]));
  const [button, slider, output, speeds] = episode.querySelector(".controls").children;
  const all = (selector) => [...episode.querySelectorAll(selector)];
  const cameras = all(".camera").map((figure) => new Camera(figure, fps, firstT, () => show(time)));
  const followers = [...all(".panel").map((panel) => setUpPanel(panel, firstT)), ...all(".caption").map(setUpCaption)];
  let time = 0;
  let step = null;
  let animation = null;

  function show(to) {
    time = Math.min(Math.max(to, 0), rows - 1);
    if (step !== Math.floor(time)) {
      step = Math.floor(time);
      slider.value = step;
      output.textContent = `t = ${firstT + step}`;
      episode.style.setProperty("--step", step);
      for (const follow of followers) follow(step);
    }
    for (const camera of cameras) camera.show(step, animation === null ? 0 : Number(speeds.value));
  }

  function advance(before) {
    animation = requestAnimationFrame((now) => {
      const filmed = cameras.map((camera) => camera.time).find((at) => at !== null); // a running video is the clock
      const to = Math.max(filmed ?? time + (Math.min(now - before, 250) / 1000) * fps * speeds.value, time);
      if (to >= rows - 1 || !episode.open) return seek(to);
      show(to);
      advance(now);
    });
  }

  function seek(to) {
    cancelAnimationFrame(animation);
    animation = null;
    button.textContent = "Play";
    show(Math.floor(to));
  }

  button.addEventListener("click", () => {
    if (animation !== null) return seek(time);
    if (step === rows - 1) seek(0);
    button.textContent = "Pause";
    advance(performance.now());
  });
  slider.addEventListener("input", () => seek(Number(slider.value)));
  episode.addEventListener("keydown", (event) => {
    const move = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
    if (!move || event.target === speeds || event.altKey || event.metaKey) return;
    event.preventDefault();
    seek(step + move * (event.shiftKey ? 10 : 1));
  });
  for (const track of all(".track")) {
    onScrub(track, (event) => {
      const box = track.getBoundingClientRect();
      seek(((event.clientX - box.left) / box.width) * rows);
    });
  }
  // A short episode starts slower, so that it lasts for two seconds.
  speeds.value = [1, 0.5, 0.25].find((speed) => rows / fps / speed >= 2) ?? 0.1;
  show(0);
}

// Call `scrub` for a click, a tap or a sideways drag. A swipe up or down is left to the browser, which scrolls.
function onScrub(element, scrub) {
  let start = null;
  let isDragging = false;
  element.addEventListener("pointerdown", (event) => {
    if (event.button) return;
    start = event;
    isDragging = event.pointerType === "mouse";
    element.setPointerCapture(event.pointerId);
    if (isDragging) scrub(event);
  });
  element.addEventListener("pointermove", (event) => {
    if (!start) return;
    isDragging ||= Math.abs(event.clientX - start.clientX) > Math.max(Math.abs(event.clientY - start.clientY), 6);
    if (isDragging) scrub(event);
  });
  element.addEventListener("pointerup", (event) => start && scrub(event));
  element.addEventListener("lostpointercapture", () => (start = null));
}

// A click on a feature plots it alone. Returns the function that shows the values of a step.
function setUpPanel(panel, firstT) {
  const { rows, times, values } = dataOf(panel);
  const columns = values.map((joined) => joined.split("|"));
  const cells = panel.querySelectorAll(".value");
  const buttons = panel.querySelectorAll("button.feature");
  const drawing = panel.querySelector(".drawing");
  const together = drawing.firstElementChild;
  const title = panel.querySelector(".chosen");
  for (const button of buttons) {
    button.addEventListener("click", () => {
      const isAlone = Boolean(title) || button.getAttribute("aria-pressed") === "false";
      for (const other of buttons) other.setAttribute("aria-pressed", isAlone && other === button);
      drawing.replaceChildren(isAlone ? button.querySelector("template").content.cloneNode(true) : together);
      if (title) title.textContent = button.querySelector(".name").textContent;
    });
  }
  return (step) => {
    const k = lastAtOrBefore(times, step);
    cells.forEach((cell, feature) => (cell.textContent = step < rows ? columns[feature][k] : "–"));
    const earlier = times[k] === step ? "" : `at t = ${firstT + times[k]}`;
    panel.querySelector(".when").textContent = step < rows ? earlier : "none after the last step";
  };
}

function setUpCaption(caption) {
  const { times, texts } = dataOf(caption);
  const line = caption.querySelector("p");
  return (step) => {
    const text = texts[lastAtOrBefore(times, step)] ?? "";
    if (line.textContent !== text) line.textContent = text;
  };
}

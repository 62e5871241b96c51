// Each episode has one time. The slider, the plots and the play button set it; frames, texts and the playhead show it.
for (const episode of document.querySelectorAll(".episode")) {
  const slider = episode.querySelector("input"), button = episode.querySelector("button");
  const steps = Number(slider.max), firstT = Number(episode.dataset.firstT), fps = Number(episode.dataset.fps);
  const clips = [...episode.querySelectorAll(".camera")].map((camera) => ({
    image: camera.querySelector("img"),
    ...JSON.parse(camera.querySelector("script").textContent),
  }));
  const captions = [...episode.querySelectorAll(".caption")].map((caption) => ({
    line: caption.querySelector("p"),
    ...JSON.parse(caption.querySelector("script").textContent),
  }));
  let time = 0, playing = false, visible = false, before = performance.now();

  function show(to) {
    time = Math.min(Math.max(to, 0), steps + 1);
    const step = Math.min(Math.floor(time), steps);
    slider.value = step;
    episode.querySelector("output").textContent = `t = ${firstT + step}`;
    episode.style.setProperty("--at", step / steps);
    for (const clip of clips) {
      const frame = clip.times.findLastIndex((t) => t <= step);
      if (frame !== clip.shown) clip.image.src = clip.frames[(clip.shown = frame)];
    }
    for (const caption of captions) {
      const text = caption.times.findLastIndex((t) => t <= step);
      if (text !== caption.shown) caption.line.textContent = caption.texts[(caption.shown = text)];
    }
  }

  function play(on) {
    playing = on;
    button.textContent = on ? "Pause" : "Play";
  }

  function tick(now) {
    const speed = Math.max(fps, steps / 40); // a long episode plays in 40 seconds
    if (playing && visible) show((time + (Math.max(now - before, 0) / 1000) * speed) % (steps + 1));
    before = now;
    requestAnimationFrame(tick);
  }

  function seek(to) {
    play(false);
    show(to);
  }

  button.addEventListener("click", () => play(!playing));
  slider.addEventListener("input", () => seek(Number(slider.value)));
  for (const track of episode.querySelectorAll(".track")) {
    for (const type of ["pointerdown", "pointermove"]) {
      track.addEventListener(type, (event) => event.buttons && seek(Math.round((event.offsetX / track.clientWidth) * steps)));
    }
  }
  new IntersectionObserver((entries) => (visible = entries.at(-1).isIntersecting)).observe(episode);
  show(0);
  play(clips.length > 0 && !matchMedia("(prefers-reduced-motion: reduce)").matches);
  requestAnimationFrame(tick);
}

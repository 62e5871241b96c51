"use strict";
const dataOf = (element) => JSON.parse(element.querySelector("script").textContent);
const lastAtOrBefore = (times, step) => times.findLastIndex((t) => t <= step);

// A camera shows pictures, until its video has loaded. If the browser cannot play the video, the pictures stay.
class Camera {
  constructor(figure, fps, firstT, onChange) {
    Object.assign(this, dataOf(figure), { figure, fps, firstT });
    this.image = figure.querySelector("img");
    this.video = figure.querySelector("video");
    this.pictures.unshift(this.image.src);
    this.isConsecutive = this.frames?.every((frame, row) => frame === this.frames[0] + row);
    for (const type of ["loadeddata", "seeked", "error"]) this.video?.addEventListener(type, onChange);
  }

  get hasVideo() {
    this.hasLoaded ||= this.video?.readyState >= HTMLMediaElement.HAVE_CURRENT_DATA;
    return this.hasLoaded && !this.video.error;
  }

  // The time of a video that is running, in steps, or else null.
  get time() {
    if (!this.hasVideo || this.video.paused) return null;
    return this.video.currentTime * this.fps - this.frames[0];
  }

  // `speed` is 0 while paused. A video runs by itself if it can, and otherwise is moved to each frame.
  show(step, speed) {
    const row = Math.min(step, this.rows - 1);
    if (this.hasVideo) this.showVideo(row, speed);
    else this.showPicture(row);
    const isSettled = this.figure.classList.contains("playable") || !this.video?.seeking; // else it shows another step's frame
    this.figure.classList.toggle("playable", Boolean(this.hasVideo && isSettled));
  }

  showVideo(row, speed) {
    const video = this.video;
    const runs = speed > 0 && speed <= 4 && this.isConsecutive && row < this.rows - 1 && !this.mayNotRun;
    if (!runs) video.pause();
    if (video.seeking) return; // "seeked" brings us back
    const drift = Math.floor(video.currentTime * this.fps) - this.frames[row];
    const isOff = video.paused ? this.sought !== row || drift : Math.abs(drift) > 1 + speed * this.fps * 0.1;
    if (isOff) {
      video.currentTime = (this.frames[row] + 0.5) / this.fps;
      this.sought = row;
    }
    if (!runs) return;
    this.sought = null; // a paused video may show the frame next to its time
    video.playbackRate = speed * (1 - 0.1 * Math.sign(drift));
    if (video.paused) video.play().catch((error) => (this.mayNotRun = error.name === "NotAllowedError"));
  }

  showPicture(row) {
    const k = lastAtOrBefore(this.times, row);
    if (k !== this.shown) this.image.src = this.pictures[k];
    this.shown = k;
    const note = this.figure.querySelector(".thinned span");
    if (note) note.textContent = `; this is t = ${this.firstT + this.times[k]}`;
  }
}

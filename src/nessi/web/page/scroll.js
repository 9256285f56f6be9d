// The transcript follows its end until the user scrolls up, by however little, or holds the pointer down to select.

import { $ } from "./dom.js";
import { holdMoved } from "./request.js";

const scroller = $("scroller");
let [isFollowing, isPressed, lastTop] = [true, false, 0];

const distance = () => scroller.scrollHeight - scroller.scrollTop - scroller.clientHeight;

export function follow(isOn = true) {
  [isFollowing, lastTop] = [isOn, scroller.scrollTop];
  keepUp();
}

/** A scroll event comes a frame late, so this is also asked before each move. */
function notice() {
  const top = scroller.scrollTop;
  if (top < lastTop && distance() > 1) isFollowing = false; // else the content has shrunk
  else if (top > lastTop && distance() < 4) isFollowing = true;
  lastTop = top;
}

function keepUp() {
  notice();
  const selection = getSelection();
  const isSelecting = isPressed || (!selection.isCollapsed && scroller.contains(selection.anchorNode));
  if (isFollowing && !isSelecting) scroller.scrollTop = scroller.scrollHeight;
  lastTop = scroller.scrollTop;
  $("latest").hidden = (isFollowing && !isSelecting) || distance() < 100 || $("transcript").hidden;
  holdMoved();
}

/** For a change of the content: if it shrinks and grows in one go, the browser moves up, and the user has not. */
export function around(change) {
  notice();
  change();
  lastTop = scroller.scrollTop;
  keepUp();
}

scroller.onscroll = () => {
  notice();
  $("latest").hidden ||= isFollowing;
  holdMoved();
};
scroller.addEventListener("wheel", ({ deltaY }) => deltaY < 0 && scroller.scrollTop > 0 && (isFollowing = false), { passive: true });
scroller.onpointerdown = () => (isPressed = true);
for (const type of ["pointerup", "pointercancel", "contextmenu"]) addEventListener(type, () => (isPressed = false));
$("latest").onclick = () => (getSelection().removeAllRanges(), follow());
const sizes = new ResizeObserver(keepUp);
for (const element of [scroller, $("transcript"), $("inbox")]) sizes.observe(element);

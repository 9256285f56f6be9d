// Files, from the user's disk into a message and from a message onto the page. No address is ever loaded.

import { Refusal } from "./api.js";
import { button, h, patch } from "./dom.js";

const IMAGE = /^image\/(png|jpeg|gif|webp)$/;
const LARGEST_BYTES = 100e6;

export async function attached(file) {
  if (!file.size) throw new Refusal(400, `${file.name} is empty.`);
  if (file.size > LARGEST_BYTES) throw new Refusal(413, `${file.name} is too large.`);
  const bytes = new Uint8Array(await file.arrayBuffer());
  let mediaType = file.type;
  // A browser goes by the name: it has no type for .py, and takes .ts for a video.
  if (!/^text\/|^application\/(pdf|json|rtf)$/.test(mediaType) && isText(bytes)) mediaType = "text/plain";
  if (!mediaType) throw new Refusal(400, `${file.name} is not a kind of file that a model can read.`);
  let binary = "";
  for (let at = 0; at < bytes.length; at += 8192) binary += String.fromCharCode(...bytes.subarray(at, at + 8192));
  return { type: "file", data: btoa(binary), mediaType, filename: file.name };
}

function isText(bytes) {
  return !bytes.includes(0) && !new TextDecoder().decode(bytes).includes("\ufffd");
}

export function fileView({ mediaType, data, filename, url }) {
  const name = filename ?? (mediaType === "application/pdf" ? "document.pdf" : mediaType);
  const element = h("div", { className: "file" });
  if (url) patch(element, [["a", { href: url }, filename ?? url]]);
  else if (IMAGE.test(mediaType)) element.append(h("img", { src: `data:${mediaType};base64,${data}`, alt: filename ?? "An image" }));
  else element.append(Object.assign(button(name, () => save(name, data)), { title: "Download" }));
  return element;
}

/** As plain bytes, so that the browser never opens it as a page of this site. */
function save(download, data) {
  const bytes = Uint8Array.from(atob(data), (character) => character.charCodeAt(0));
  const href = URL.createObjectURL(new Blob([bytes], { type: "application/octet-stream" }));
  h("a", { href, download }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}

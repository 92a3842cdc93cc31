// Elements and numbers. Every string reaches the page through `fill`, as a text node.

// Controls, direction marks, lone surrogates and the like. Tab, line feed and the two joiners are part of writing.
const UNSEEN = /((?![\t\n\u200c\u200d])[\p{Cc}\p{Cf}\p{Cs}\p{Zl}\p{Zp}])/gu;
const codePoint = (character) => `U+${character.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}`;
const plain = (text) => text.replace(UNSEEN, (character) => `⟨${codePoint(character)}⟩`);
const byId = (id) => document.getElementById(id);

function fill(node, ...children) {
  node.replaceChildren();
  for (const child of children.flat(Infinity).filter(Boolean)) {
    if (typeof child !== "string") node.append(child);
    else child.split(UNSEEN).forEach((part, i) => node.append(i % 2 ? el("span.unseen", codePoint(part)) : part));
  }
  return node;
}

// el("p.quiet", "text", child, [more]). Children that are false, null or 0 are passed over.
function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  return fill(node, children);
}

function styled(node, properties) {
  for (const [name, value] of Object.entries(properties)) node.style.setProperty(name, value);
  return node;
}

function offer(select, labels, chosen = 0) {
  fill(select, labels.map((label) => el("option", plain(label))));
  select.selectedIndex = chosen;
  select.parentNode.hidden = labels.length < 2;
}

// For the page's own sentences, which name flags and commands.
const withCode = (text) =>
  text.split(/(--[a-z-]+|megatron-rl [a-z]+)/).map((part, i) => (i % 2 ? el("code", part) : part));

const whole = (value) => value.toLocaleString("en");
const counted = (count, noun, plural = `${noun}s`) => `${whole(count)} ${count === 1 ? noun : plural}`;
const percent = (share) => `${figure(100 * share)}%`;
const signed = (value) => (value > 0 ? "+" : "") + figure(value);

function figure(value, digits = 3) {
  const size = Math.abs(value);
  const notation = size && (size < 1e-3 || size >= 1e15) ? "scientific" : size >= 1e4 ? "compact" : "standard";
  const maximumSignificantDigits = size >= 1e3 && size < 1e4 ? Math.max(digits, 4) : digits;
  const text = (value || 0).toLocaleString("en", { notation, maximumSignificantDigits });
  return text.replace("E", "e").replaceAll("-", "−");
}

function duration(seconds) {
  if (seconds < 60) return `${figure(seconds)} s`;
  const [count, large, small] = seconds < 3600 ? [seconds, "min", "s"] : [seconds / 60, "h", "min"];
  return `${whole(Math.floor(Math.round(count) / 60))} ${large} ${Math.round(count) % 60} ${small}`;
}

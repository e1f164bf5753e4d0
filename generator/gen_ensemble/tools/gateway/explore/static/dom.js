// Every element of the page is made here. A string child becomes a text node, so users' text is never parsed as HTML.

export const byId = (id) => document.getElementById(id);

export function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

export const span = (className, ...children) => element("span", { className }, ...children);

/** Returns a bar that is filled to a share between 0 and 1. */
export function bar(share) {
  const filled = span("filled");
  filled.style.width = `${100 * share}%`;
  return span("bar", filled);
}

/** Finding and making elements. Text only ever goes in as text, so that markup in a name or a cell is inert. */

export type Content = Node | string;

export function byId(id: string): HTMLElement;
export function byId<T extends Element>(id: string, type: new () => T): T;
export function byId(id: string, type: new () => Element = HTMLElement): Element {
  const element = document.getElementById(id);
  if (element instanceof type) return element;
  throw new Error(`the page has no ${type.name} with the id ${id}`);
}

export function make<K extends keyof HTMLElementTagNameMap>(
  tag: K,
  attributes: Readonly<Record<string, string>> = {},
  ...content: Content[]
): HTMLElementTagNameMap[K] {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...content);
  return element;
}

/** Adds a template's content to the end of an element. */
export function mount(template: string, parent: string): void {
  byId(parent).append(byId(template, HTMLTemplateElement).content.cloneNode(true));
}

/** Sets an element's text, unless it has that already, which a screen reader would announce again. */
export function say(id: string, text: string): void {
  if (byId(id).textContent !== text) byId(id).textContent = text;
}

export function listItems(lines: readonly string[]): HTMLElement[] {
  return lines.map((line) => make("li", {}, line));
}

export function counted(count: number, noun?: string): string {
  return count.toLocaleString("en") + (noun ? ` ${noun}${count === 1 ? "" : "s"}` : "");
}

export function showIdentity(id: string): void {
  say("device", id);
  byId("identity").hidden = false;
}

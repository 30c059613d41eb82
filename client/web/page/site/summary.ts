/** Shows what was read from a file, so that a person can see that it was understood. */

import type { Summary } from "../../src/index.ts";
import { Bar } from "../bars.ts";
import { counted, make } from "../dom.ts";
import { messageBox } from "../messages.ts";

const MOST_SHOWN = 60; // columns, classes or ranges

export function summaryView({ form, preview, classes, ranges, notes }: Summary): HTMLElement[] {
  return [
    preview && firstRows(preview, form),
    classes.length > 0 && tally(classes),
    notes.length > 0 && messageBox({ title: "Worth a look", details: notes, tone: "note" }),
    spans(ranges),
  ].filter((part) => part instanceof HTMLElement);
}

function firstRows({ headings, used, rows }: NonNullable<Summary["preview"]>, form: string): HTMLElement {
  const header = headings.map((heading, at) => (used[at] ? heading : `${heading} (not used)`));
  const shown = [header, ...rows].map((row) => row.slice(0, MOST_SHOWN));
  const note = `Read as ${form}. ${more(headings, "column")}`;
  return make(
    "div",
    {},
    make("h3", {}, "The first rows"),
    table("The first rows", shown, used),
    make("small", {}, note),
  );
}

function tally(classes: Summary["classes"]): HTMLElement {
  const total = classes.reduce((sum, { count }) => sum + count, 0) || 1;
  const bars = classes
    .slice(0, MOST_SHOWN)
    .map(({ name, count }) => new Bar(name).show(count / total, counted(count)));
  const chart = make("ul", { class: "bars" }, ...bars.map(({ element }) => element));
  return make(
    "div",
    {},
    make("h3", {}, "Examples of each class"),
    chart,
    make("small", {}, more(classes, "class")),
  );
}

function spans(ranges: Summary["ranges"]): HTMLElement {
  const title = "The range of each value";
  const figure = (value: number): string =>
    Number.isNaN(value) ? "missing" : `${Number(value.toPrecision(6))}`;
  const rows = ranges
    .slice(0, MOST_SHOWN)
    .map(({ name, least, most }) => [name, figure(least), figure(most)]);
  const content = [
    table(title, [["Value", "Least", "Greatest"], ...rows]),
    make("small", {}, more(ranges, "value")),
  ];
  return make("details", {}, make("summary", {}, title), ...content);
}

/** A table that scrolls sideways by itself, by keyboard too. */
function table(
  label: string,
  [header = [], ...rows]: string[][],
  used: readonly boolean[] = [],
): HTMLElement {
  const line = (tag: "th" | "td", cells: string[]): HTMLElement =>
    make(
      "tr",
      {},
      ...cells.map((cell, at) => make(tag, used[at] === false ? { class: "unused" } : {}, cell)),
    );
  const parts = [
    make("thead", {}, line("th", header)),
    make("tbody", {}, ...rows.map((row) => line("td", row))),
  ];
  return make(
    "div",
    { class: "scrolls", role: "region", tabindex: "0", "aria-label": label },
    make("table", {}, ...parts),
  );
}

function more({ length }: readonly unknown[], noun: string): string {
  return length > MOST_SHOWN ? `The last one shown is ${noun} ${MOST_SHOWN} of ${counted(length)}.` : "";
}

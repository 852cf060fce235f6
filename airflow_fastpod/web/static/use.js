// Requested against used, and the advice: what `fastpod usage` says.
import { bar, bytes, cores, count, element, section, styled, table, taskLink } from "./elements.js";

const MOST_CHARTED = 10;
const MOST_LISTED = 200;
const PERIODS = { 1: "Last day", 7: "Last 7 days", 30: "Last 30 days", 90: "Last 90 days" };
const chosen = { days: 30, filter: "", column: null, isDescending: true, opened: new Set() };

const nameOf = (task) => `${task.dag_id}.${task.task_id}`;
// Each has its cell, and what it is sorted by.
const COLUMNS = {
  Task: [taskLink, nameOf],
  Tries: [(task) => count(task.tries), (task) => task.tries],
  "Peak memory": [(task) => bytes(task.peak_memory_bytes), (task) => task.peak_memory_bytes],
  "Memory request": [(task) => orNone(bytes, task.memory_request_bytes), (task) => task.memory_request_bytes],
  "CPU, p95": [(task) => cores(task.cpu_millicores), (task) => task.cpu_millicores],
  "CPU request": [(task) => orNone(cores, task.cpu_request_millicores), (task) => task.cpu_request_millicores],
  "Risk or waste": [riskOrWaste, (task) => -task.rank],
  "Advised requests": [advice, (task) => parseInt(task.advice?.requests.memory ?? 0)],
};

export const address = () => `api/usage?days=${chosen.days}`;

export function controls(redraw, refresh) {
  const options = Object.entries(PERIODS).map(([value, text]) => new Option(text, value, false, value == chosen.days));
  const period = element("select", { ariaLabel: "Period" }, options);
  const filter = element("input", { type: "search", placeholder: "Filter by DAG or task", value: chosen.filter });
  period.onchange = () => refresh((chosen.days = period.value));
  filter.oninput = () => redraw((chosen.filter = filter.value));
  return [period, filter];
}

export function draw(report, redraw) {
  if (!report.tasks.length) {
    return [element("p", {}, "No try has been measured in this period. [fastpod] measure_usage = True turns that on.")];
  }
  const tasks = report.tasks
    .map((task, rank) => ({ ...task, rank })) // the worst comes first
    .filter((task) => nameOf(task).toLowerCase().includes(chosen.filter.toLowerCase()));
  if (chosen.column) {
    const key = COLUMNS[chosen.column][1];
    tasks.sort((a, b) => ((key(a) > key(b)) - (key(a) < key(b))) * (chosen.isDescending ? -1 : 1));
  }
  const cells = Object.fromEntries(Object.entries(COLUMNS).map(([title, [cell]]) => [title, cell]));
  const charted = tasks.slice(0, MOST_CHARTED);
  return [
    styled(
      "columns",
      section("Peak memory, against its request", chart(charted, "peak_memory_bytes", "memory_request_bytes", bytes)),
      section("CPU, against its request", chart(charted, "cpu_millicores", "cpu_request_millicores", cores)),
    ),
    section("Tasks", table(cells, tasks.slice(0, MOST_LISTED), (title) => sortingHeader(title, redraw))),
    tasks.length > MOST_LISTED && element("p", {}, `These are the first ${MOST_LISTED} of ${count(tasks.length)} tasks.`),
  ];
}

function orNone(format, amount) {
  return amount ? format(amount) : "none";
}

function chart(tasks, used, requested, format) {
  const scale = Math.max(...tasks.flatMap((task) => [task[used], task[requested]]));
  const row = (task) => [
    styled("name", nameOf(task)),
    bar(task[used], task[requested], scale),
    styled("muted", format(task[used]) + (task[requested] ? ` of ${format(task[requested])}` : ", no request")),
  ];
  return styled("chart", tasks.flatMap(row));
}

function sortingHeader(title, redraw) {
  const onclick = () => {
    chosen.isDescending = chosen.column === title ? !chosen.isDescending : title !== "Task";
    chosen.column = title;
    redraw();
  };
  const ariaSort = chosen.column !== title ? null : chosen.isDescending ? "descending" : "ascending";
  return element("th", { ariaSort }, element("button", { onclick }, title));
}

function riskOrWaste(task) {
  const wasted = Object.entries({ "GiB-hours": task.wasted_gib_hours, "core-hours": task.wasted_core_hours });
  return [
    ...task.risks.map((risk) => styled("error", risk)),
    ...wasted.map(([unit, amount]) => amount > 0 && styled("", `${count(+amount.toPrecision(3))} ${unit} unused`)),
  ];
}

function advice(task) {
  if (!task.advice) return styled("muted", task.note);
  const [{ requests, limits }, name] = [task.advice, nameOf(task)];
  const code = element(
    "pre",
    {},
    `executor_config={"pod_override": k8s.V1Pod(spec=k8s.V1PodSpec(containers=[k8s.V1Container(
    name="base",
    resources=k8s.V1ResourceRequirements(
        requests=${JSON.stringify(requests)},
        limits=${JSON.stringify(limits)},
    ),
)]))}`,
  );
  const copy = element("button", {}, "Copy");
  copy.onclick = () => {
    getSelection().selectAllChildren(code);
    // navigator.clipboard is missing where Airflow is served without TLS.
    copy.textContent = document.execCommand("copy") ? "Copied" : "Press Ctrl-C";
    if (copy.textContent === "Copied") getSelection().removeAllRanges();
  };
  const summary = element("summary", {}, `${requests.memory}, ${requests.cpu} CPU`);
  const details = element("details", { open: chosen.opened.has(name) }, summary, code, copy);
  details.ontoggle = () => chosen.opened[details.open ? "add" : "delete"](name);
  return details;
}

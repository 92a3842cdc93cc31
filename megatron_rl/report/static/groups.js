// The browser of groups.

const FILTERS = {
  "all groups": () => true,
  "unequal rewards": (group) => group.size - group.unscored > 1 && !group.constant,
  "equal rewards": (group) => group.constant,
  "cut off": (group) => group.cutOff,
  unscored: (group) => group.unscored,
};

const tag = (text, tone = "plain") => el(`span.tag.${tone}`, text);
const fileName = (file) => `${file.kind === "eval" ? "evaluation" : "training"}, step ${whole(file.step)}`;

function message({ role, text, omitted, end, turn, branch, name, reward, error }) {
  const notes = [name, turn && `turn ${turn}`, branch && `branch ${branch}`, reward && `reward ${reward}`];
  const gap = omitted && el("span.gap", `${counted(omitted, "character")} left out`);
  const kind = role && !["assistant", "token ids"].includes(role) ? "div.message.other" : "div.message";
  return el(branch ? `${kind}.branch` : kind,
    role && el("bdi.role", role), notes.map((note) => note && [" ", el("bdi.note", note)]),
    error && [" ", el("span.note.bad", "error")],
    text || gap ? el("pre", text, gap, end) : !role && el("p.quiet", "empty"));
}

function advantageBar(advantage, largest) {
  const bar = styled(el(advantage > 0 ? "i.up" : "i.down"), { width: `${(50 * Math.abs(advantage)) / largest}%` });
  return el("p", el("span.quiet", "advantage"), el("b", signed(advantage)), el("span.advantage", bar));
}

function response(each, largest, isTraining, isScored) {
  const score = (value) => (value === null ? "none" : figure(value, 4));
  const facts = el("div.facts",
    isScored && el("p", el("span.quiet", "reward"), el("b", score(each.reward))),
    isScored && isTraining && each.advantage !== null && advantageBar(each.advantage, largest),
    each.scores.length > 1 && each.scores.map(([name, value]) => el("p.quiet", el("bdi", name), score(value))));
  const tags = el("div.tags", each.correct && tag("right", "good"), each.cutOff && tag("cut off", "warn"),
    each.failure && tag("failed", "bad"), each.dropped && tag("filtered out"), tag(counted(each.tokens, "token")),
    each.turns > 1 && tag(counted(each.turns, "turn")), each.branches > 1 && tag(`${whole(each.branches)} branches`),
    each.toolCalls > 0 && tag(counted(each.toolCalls, "tool call")),
    each.toolErrors > 0 && tag(counted(each.toolErrors, "tool error"), "warn"));
  return el("li.response", facts, el("div",
    each.prompt && el("div.prompt", el("h3", "Its own prompt"), each.prompt.map(message)),
    each.messages.map(message), each.failure && el("div.bad", message(each.failure))), tags);
}

function groupView(group, file, isOpen) {
  const isTraining = file.kind === "rollouts";
  const run = RUNS[byId("run").selectedIndex];
  const isScored = !run.needsNoRewards || group.mean !== null || run.curves.has(`env/${group.env}/reward_mean`);
  const largest = extent(group.responses.map((each) => Math.abs(each.advantage)))[1] || 1;
  const tone = ({ advantage, correct }) =>
    (isTraining ? advantage > 0 : correct) ? "i.up" : !isTraining || advantage < 0 ? "i.down" : "i";
  const asked = group.prompt.findLast((each) => each.role === "user") ?? group.prompt.at(-1);
  const opening = asked?.role !== "token ids" && [...(asked?.text ?? "")].slice(0, 200).join("").trim();
  const strip = el("span.strip", group.responses.map((each) => el(tone(each))));
  strip.title = isTraining ? "Advantages: positive, zero and negative" : "Responses: right and wrong";
  const details = el("details.card", el("summary",
    el("bdi.asked", opening || `Group ${group.name}`),
    el("span.tags", group.constant && isTraining && tag("constant", "warn"),
      group.cutOff && tag(`${group.cutOff} cut off`),
      isScored && group.unscored && tag(`${group.unscored} unscored`, "bad"), el("bdi.tag", group.env)),
    isScored && [strip,
      el("span.mean", el("span.quiet", "mean "), el("b", group.mean === null ? "none" : figure(group.mean)))]));
  const about = [
    `group ${group.name}`, group.row && `row ${group.row}`,
    group.images && `${counted(group.images, "image")} not shown`,
    group.size > group.responses.length && `${group.responses.length} of ${counted(group.size, "response")}`,
  ].filter(Boolean).join(" · ");
  const show = () => details.children.length === 1 && details.append(
    el("div.prompt", el("h3", "Prompt ", el("span.quiet", about)), group.prompt.map(message),
      group.columns && message({ ...group.columns, role: "columns" })),
    el("ol", group.responses.map((each) => response(each, largest, isTraining, isScored))));
  details.addEventListener("toggle", show);
  if ((details.open = isOpen)) show();
  return details;
}

function showGroups() {
  const file = RUNS[byId("run").selectedIndex].files[byId("file").selectedIndex];
  const wanted = byId("search").value.toLowerCase();
  const holds = ({ text, end = "" }) => `${text}\n${end}`.toLowerCase().includes(wanted);
  const texts = (group) => [{ text: group.env }, ...group.prompt, ...group.responses.flatMap((each) => each.messages)];
  const groups = (file?.groups ?? []).filter(FILTERS[byId("filter").value]).filter((group) => texts(group).some(holds));
  // An open group of long responses would push the others out of sight.
  const short = groups.filter((group) => JSON.stringify(group.responses).length < 8000);
  const opened = short.find(FILTERS["unequal rewards"]) ?? short[0];
  fill(byId("group-list"), groups.map((group) => groupView(group, file, group === opened)));
  fill(byId("group-count"), !file ? "This run has no rollout files." : [
    `Showing ${whole(groups.length)} of ${counted(file.total, "group")} from ${fileName(file)}.`,
    file.total > file.groups.length && withCode(` The page holds ${whole(file.groups.length)} of them (--groups).`),
  ]);
}

function chooseRun() {
  const { files } = RUNS[byId("run").selectedIndex];
  const latest = files.findLastIndex((file) => file.kind === "rollouts");
  offer(byId("file"), files.map(fileName), latest < 0 ? files.length - 1 : latest);
  showGroups();
}

function startGroups() {
  offer(byId("run"), RUNS.map((run) => run.name));
  offer(byId("filter"), Object.keys(FILTERS));
  byId("run").onchange = chooseRun;
  byId("file").onchange = byId("filter").onchange = byId("search").oninput = showGroups;
  chooseRun();
}

// The runs at a glance, which curves there are, and the time.

const RUNS = JSON.parse(byId("data").textContent).map((run, index) => ({
  ...run, index, curves: new Map(run.curves), shown: true,
}));
const METRICS = [...new Set(RUNS.flatMap((run) => [...run.curves.keys()]))].sort();
const SCORES = METRICS.map((key) => key.match(/^eval\/(.*)\/pass@(\d+)$/s)).filter(Boolean)
  .map(([key, env, k]) => ({ key, env, k: Number(k) }));
const LOSSES = METRICS.map((key) => key.match(/^eval\/(.*)\/(loss|kl)$/s)).filter(Boolean)
  .map(([key, env, kind]) => ({ key, env, name: kind === "kl" ? "KL" : kind }));
const ENVIRONMENTS = [
  ...new Set([...RUNS.flatMap((run) => run.environments), ...[...SCORES, ...LOSSES].map((each) => each.env)]),
];
const hasRewards = (run) => !run.needsNoRewards || run.curves.has("rl/reward_mean");
const ifRecorded = (...specs) => specs.filter((spec) => METRICS.includes(spec.key));
const MOST_SCORES = 3;
const PHASES = new Map(Object.entries({
  generate: "generating and scoring", train: "training", rest: "the rest", forward_backward: "forward and backward",
  logprobs: "log-probs", optimizer: "optimizer", evaluate: "evaluation", prepare: "the algorithm's prepare",
  pack: "packing", record: "recording", export: "export",
}));
const total = (phases) => phases.reduce((sum, [, seconds]) => sum + seconds, 0);

function tile(label, values, note) {
  const before = values.length > 1 && el("span.before", `${values[0]} → `);
  return el("div", el("dt", label), el("dd.value", before, values.at(-1) ?? "–"), el("dd.quiet", note));
}

function findingItem({ title, where, span, evidence, cause, remedy, examples, branch }) {
  const example = ({ file, line, shows, text }) =>
    el("div.example", el("p.quiet", el("bdi", `${file}, line ${line}: ${shows}`)), el("pre", text));
  return el("li",
    el("p", el("b", title), where && el("bdi.tag", where), span && el("span.tag", span), " ", evidence),
    el("p.remedy", withCode([cause, remedy].filter(Boolean).join(" "))),
    examples.map(example),
    branch && el("p.remedy", el("bdi", branch.advice)),
    branch?.command && el("pre.command", branch.command));
}

function runCard(run) {
  const toggle = Object.assign(el("input"), { type: "checkbox", checked: true });
  toggle.onchange = () => ((run.shown = toggle.checked), showCurves());
  const seconds = total(run.seconds);
  const generating = new Map(run.seconds).get("generate") / seconds;
  const span = run.window > 1 ? `${run.window} rollout batches` : "rollout batch";
  const trend = (label, values) =>
    tile(label, values.map((value) => figure(value)), [null, `last ${span}`, `first and last ${span}`][values.length]);
  const heldOut = ({ key, env }, name, format) => {
    const ends = run.curves.get(key)?.ends ?? [];
    const note = ends.length && `${name}, step ${ends.map(([step]) => whole(step)).join(" → ")}`;
    return tile(["Held-out ", el("bdi", env)], ends.map(([, value]) => format(value)), note);
  };
  const tiles = el("dl.tiles",
    hasRewards(run) && trend("Reward", run.reward),
    run.sftLoss.length && trend("SFT loss", run.sftLoss),
    run.teacherKl.length && trend("KL to the teacher", run.teacherKl),
    SCORES.filter((score) => score.k === 1 && (hasRewards(run) || run.curves.has(score.key)))
      .slice(0, MOST_SCORES).map((score) => heldOut(score, "pass@1", percent)),
    LOSSES.filter((loss) => run.curves.has(loss.key)).slice(0, MOST_SCORES)
      .map((loss) => heldOut(loss, loss.name, figure)),
    tile("Last step", run.steps.slice(-1).map(whole), counted(run.rolloutBatches, "rollout batch", "rollout batches")),
    tile("Time in steps", seconds ? [duration(seconds)] : [],
      generating >= 0 && `${Math.round(100 * generating)}% generating`));
  const findings = run.findings.map(findingItem);
  const calm = run.rolloutBatches ? tag("✓ none of the usual failures", "good") : tag("no training steps");
  return el("article.card",
    el("div.heading", el("h2", swatch(run), el("bdi", run.name)),
      findings.length ? tag(`⚠ ${counted(findings.length, "warning")}`, "warn") : calm,
      RUNS.length > 1 && el("label", toggle, "in charts")),
    tiles, findings.length && el("ul.findings", findings));
}

function scoreCharts(env) {
  const own = SCORES.filter((score) => env === undefined || score.env === env);
  const envs = [...new Set(own.map((score) => score.env))];
  const more = envs.length > MOST_SCORES ? `; choose an environment for ${envs.length - MOST_SCORES} more` : "";
  const isLargest = (score) => !own.some((other) => other.env === score.env && other.k > score.k);
  const shown = own.filter((score) => envs.indexOf(score.env) < MOST_SCORES && (score.k === 1 || isLargest(score)));
  return shown.map(({ key, env, k }) => ({
    title: ["Evaluation · ", el("bdi", env), k > 1 && `, pass@${k}`], key, share: true,
    about: `held-out pass@${k}, with its 95% interval${more}`,
  }));
}

function lossCharts(env) {
  const own = LOSSES.filter((loss) => env === undefined || loss.env === env);
  const more = own.length > MOST_SCORES ? `; choose an environment for ${own.length - MOST_SCORES} more` : "";
  return own.slice(0, MOST_SCORES).map(({ key, env, name }) => ({
    title: ["Evaluation · ", el("bdi", env), `, ${name}`], key, about: `held-out ${name}${more}`, zero: false,
  }));
}

function showCurves() {
  const runs = RUNS.filter((run) => run.shown);
  const index = byId("axis").selectedIndex;
  const places = runs.flatMap((run) => [...run.curves.values()]).flatMap(({ points, broken }) =>
    [points[0], points.at(-1), broken].filter(Boolean).map((point) => point[index]));
  const [low, high] = extent(places);
  const axis = { index, low, high: high > low ? high : low + 1 };
  const show = (id, specs) => fill(byId(id), specs.map((spec) => chart({ zero: true, ...spec }, runs, axis)));

  const env = ENVIRONMENTS[byId("environment").selectedIndex - 1];
  const own = (title, name) => env === undefined
    ? { title, key: `rl/${name}` } : { title: [title, " · ", el("bdi", env)], key: `env/${env}/${name}` };
  const ifAbsent = "Not recorded: no update was made, or the algorithm does not report it.";
  // Without rewards, a chart that only RL fills is left out, and not shown empty.
  const isRl = RUNS.some(hasRewards);
  const evaluations = [...scoreCharts(env), ...lossCharts(env)];
  show("main-charts", [
    ...(isRl ? [{ ...own("Reward", "reward_mean"), about: "mean over scored responses", zero: false }] : []),
    ...ifRecorded(
      { title: "SFT loss", key: "sft/loss", about: "−log-prob of the conversations' tokens", zero: false },
      { title: "KL to the teacher", key: "distill/kl", about: "reverse KL, a token", zero: false }),
    ...(evaluations.length ? evaluations : [{ title: "Evaluation", about: isRl ? "held-out pass@1" : "held-out" }]),
  ]);
  const showUsual = (id, specs) => show(id, isRl ? specs : ifRecorded(...specs));
  showUsual("charts", [
    { ...own("Length", "length_mean"), about: "mean sampled tokens" },
    { ...own("Cut off", "cut_off_share"), about: "responses that hit the limit", share: true },
    ...(isRl ? [{ ...own("Constant groups", "constant_group_share"), about: "groups with equal rewards", share: true }]
      : []),
    { title: "Entropy", key: "rl/entropy", about: "mean −log-prob of sampled tokens",
      ifAbsent: "Not recorded: there are no log-probs from sampling." },
    { title: "KL", key: "rl/kl_term", about: "to the reference, by k3", ifAbsent,
      ifZero: "0 at every step. It is not measured when --grpo-kl-beta is 0." },
    { title: "Clipped", key: "clip_ratio/region_mean", about: "tokens whose ratio was clipped", share: true, ifAbsent,
      ifZero: "0 at every step, as it is when a rollout batch gets one update." },
    { title: "Mismatch", key: "rl/logprob_mismatch_mean", about: "trainer to generator, in log-prob", log: true },
    { title: "Gradient norm", key: "grad_norm", about: "before clipping", ifAbsent },
    ...ifRecorded(
      { title: "Value loss", key: "value_model/loss", about: "the critic's" },
      { title: "Explained variance", key: "value_model/explained_variance", about: "of the returns, by the critic" },
      { title: "Dropped", key: "rl/dropped_share", about: "tokens that a correction masked", share: true },
      { ...own("Retired", "retired_rows"), about: "solved prompts that are no longer drawn" }),
  ]);
  showUsual("time-charts", [
    { title: "Step time", key: "time/step", about: "seconds" },
    { title: "Generation", key: "throughput/generated_tokens_per_s", about: "tokens a second" },
    { title: "Training", key: "throughput/trained_tokens_per_s", about: "tokens a second" },
    { title: "Memory", key: "memory/peak_gb", about: "peak so far, in GB" },
  ]);
  const key = METRICS[byId("metric").selectedIndex];
  show("any-chart", key === undefined ? [] : [{ title: el("bdi", key), key, zero: false }]);
  drawCharts();
}

function timeBar(run, phases, label) {
  const longest = Math.max(...RUNS.flatMap((each) => [total(each.seconds), total(each.profile)]));
  const sum = total(phases);
  const tint = (node, name) => styled(node, { background: `var(--phase-${PHASES.has(name) ? name : "rest"})` });
  const parts = phases.map(([name, seconds]) => styled(tint(el("i"), name), { "flex-grow": seconds / sum }));
  return sum > 0 && el("div.time",
    el("p", RUNS.length > 1 && el("bdi", run.name), el("b", duration(sum)), el("span.quiet", withCode(label))),
    styled(el("div.bar", parts), { width: `${(100 * sum) / longest}%` }),
    el("ul.key", phases.map(([name, seconds]) => el("li", tint(el("i"), name), PHASES.get(name) ?? name,
      el("b", `${Math.round((100 * seconds) / sum)}%`), el("span.quiet", duration(seconds))))));
}

document.title = plain(`${RUNS.map((run) => run.name).join(", ")} · megatron-rl report`);
fill(byId("runs"), RUNS.map(runCard));
const bars = RUNS.flatMap((run) => [
  timeBar(run, run.seconds, "in steps, without start-up, evaluation and saving"),
  timeBar(run, run.profile, "in the phases that --rl-profile timed"),
]).filter(Boolean);
fill(byId("time-bars"), bars.length ? bars : el("p.quiet", "No step has been timed."));
const notes = RUNS.flatMap((run) =>
  run.notes.map((note) => el("li", RUNS.length > 1 && el("bdi.tag", run.name), withCode(note))));
fill(byId("notes"), notes.length ? notes : el("li.quiet", "Nothing: every step and every recorded group is here."));
offer(byId("environment"), ENVIRONMENTS.length > 1 ? ["all", ...ENVIRONMENTS] : ["all"]);
offer(byId("metric"), METRICS, Math.max(0, METRICS.indexOf("lm loss")));
byId("any").hidden = !METRICS.length;
byId("environment").onchange = byId("axis").onchange = byId("metric").onchange = showCurves;
showCurves();
startGroups();
new ResizeObserver(drawCharts).observe(byId("charts"));

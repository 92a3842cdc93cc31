"""The report, as Chromium shows it: make test-report. The file's name keeps it out of `make test`."""

import re

import pytest

from tests.browser import DOWN, END, ENTER, HOME, LEFT, RIGHT, TAB, chromium
from tests.launcher import write_lines
from tests.made_up_runs import MARKUP, hostile_run, report, rollout, run_without_rewards, scores, step, write_run

CARDS = "#main-charts figure, #charts figure"


@pytest.fixture(scope="module")
def started():
    with chromium() as browser:
        yield browser


@pytest.fixture
def browser(started):
    yield started
    assert started.complaints() == []


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    root, envs = tmp_path_factory.mktemp("runs"), ("sums", "code")
    good = [step(n, envs=envs, reward_mean=n / 40) | {"env/code/reward_mean": n - 60} for n in range(1, 31)]
    good = [{"iteration": 0} | scores("sums", 0.2), *good[:-1], good[-1] | scores("sums", 0.8)]
    bad = [step(n, seed=1, kl_term=0, cut_off_share=0.9, entropy=None if n == 7 else 1) for n in range(1, 21)]
    turns = [{"role": "assistant", "content": "6*7="}, {"role": "tool", "content": "42", "is_error": True}]
    turns.append({"role": "assistant", "content": "", "branch": 1, "tool_calls": [{"function": {"name": "add"}}]})
    rollouts = [
        *(rollout(0, 1, advantage=0) for _ in range(2)),
        rollout(1, 0, finish_reason="length", response="a" * 5000),
        rollout(1, 1, correct=True, turns=turns, rewards={"format": 0.25, "answer": 0.75}),
        rollout(2, None, env_id="code", failure="timed out", kept=False),
    ]
    write_run(root / "good/run", good, rollouts_1=rollouts[:2], rollouts_30=rollouts, eval_30=[rollout(7, 1)])
    write_lines(root / "good/run/profiles/profile.jsonl", [{"iteration": 1, "seconds": {"pack": [10, 20], "x": [45]}}])
    return report(root / "report.html", root / "good/run", write_run(root / "bad/run", bad))


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    root = tmp_path_factory.mktemp("hostile")
    return report(root / "report.html", hostile_run(root), write_run(root / "plain", [step(1)]))


def card(browser, title):
    (text,) = (text for text in browser.texts(CARDS) if text.startswith(title))
    return text


def test_runs_at_a_glance(browser, compared):
    browser.open(compared)
    good, bad = browser.texts("#runs article")
    assert "none of the usual failures" in good and "0.0875 → 0.688" in good and "20% → 80%" in good
    assert "2 warnings" in bad and "90% of responses hit the length limit" in bad and "--rl-max-new-tokens" in bad
    titles = "Reward,Evaluation · sums,Length,Cut off,Constant groups,Entropy,KL,Clipped,Mismatch,Gradient norm"
    assert browser.texts("#curves h3") == titles.split(",") and len(browser.texts("#curves .plot")) == 10
    assert "good/run 80% step 30 bad/run not recorded" in card(browser, "Evaluation")
    assert "bad/run 0 or not measured" in card(browser, "KL") and "not finite at step 7" in card(browser, "Entropy")
    assert browser.texts(".key")[1] == "x 75% 45 s packing 25% 15 s"
    widths = browser.run("return [...document.querySelectorAll('.bar')[1].children].map(part => part.offsetWidth)")
    assert widths[0] / widths[1] == pytest.approx(3, rel=0.1)


def test_a_failure_shows_its_step_its_rollouts_as_text_and_its_command(browser, tmp_path):
    lines = [step(n, **{"reward_mean": 0.1} if n > 24 else {}) for n in range(1, 31)]
    run = write_run(
        tmp_path / "run", lines, **{f"rollouts_{n}": [rollout(0, 0, response=MARKUP)] for n in range(25, 31)}
    )
    (run / "checkpoints/iter_0000020/megatron_rl").mkdir(parents=True)
    (run / "config.yaml").write_text("lr: 1")
    browser.open(report(tmp_path / "report.html", run))
    (finding,) = browser.texts(".findings li")
    assert "Reward collapse" in finding and "from step 25" in finding and "line 1: reward 0" in finding
    assert browser.texts(".findings .example pre") == [MARKUP] and browser.run("return window.ran") is None
    assert browser.texts(".findings .command")[0].endswith("/run/checkpoints --ckpt-step 20")


@pytest.mark.parametrize(
    ("metric", "title", "held_out", "more"),
    [("sft/loss", "SFT loss", "loss", []), ("distill/kl", "KL to the teacher", "KL", ["Entropy", "Mismatch"])],
)
def test_a_run_without_rewards_shows_its_losses_and_no_reward(browser, tmp_path, metric, title, held_out, more):
    browser.open(report(tmp_path / "report.html", run_without_rewards(tmp_path / "run", metric)))
    (glance,) = browser.texts("#runs article")
    assert f"{title} 1.22 → 0.11" in glance and f"2.5 → 0.5 {held_out}, step 0 → 30" in glance
    assert "none of the usual failures" in glance and "Reward" not in glance and "NaN" not in glance
    titles = [title, f"Evaluation · chats, {held_out}", "Length", "Cut off", *more, "Gradient norm"]
    assert browser.texts("#curves h3") == titles and len(browser.texts("#curves .plot")) == len(titles)
    assert browser.texts("#group-list summary") == ["Question 0? chats", "Question 1? chats"]
    assert browser.texts(".response") == ["Answer worth None. 3 tokens"]


def test_a_critic_and_what_is_dropped_or_retired_have_charts(browser, tmp_path):
    critic = {"value_model/loss": 0.25, "value_model/explained_variance": -0.5}
    lines = [step(n, dropped_share=0.02, retired_rows=n) | critic for n in (1, 2)]
    browser.open(report(tmp_path / "report.html", write_run(tmp_path / "run", lines)))
    for title, value in (("Value loss", "0.25"), ("Explained variance", "−0.5"), ("Dropped", "2%"), ("Retired", "2")):
        assert card(browser, title).endswith(f" {value} step 2")


def test_a_curve_lies_where_its_axes_say(browser, compared):
    browser.open(compared)
    labels, path = browser.run("""
        const plot = document.querySelector(".plot");
        const labels = [...plot.querySelectorAll("text")].map(t => [t.textContent.trim(), t.x.baseVal[0].value]);
        const grid = [...plot.querySelectorAll(".grid")].map(line => line.getBBox().y);
        return [labels.map(([text, x], i) => [Number(text), grid[i] ?? x, i < grid.length]),
                plot.querySelector(".line").getAttribute("d")]""")

    def value(pixel, vertical):
        (low, start), *_, (high, end) = ((number, place) for number, place, own in labels if own == vertical)
        return low + (high - low) * (float(pixel) - start) / (end - start)

    points = re.findall(r"([\d.]+) ([\d.]+)", path)
    assert [value(x, False) for x, _ in points] == pytest.approx(range(1, 31), abs=0.01)
    assert [value(y, True) for _, y in points] == pytest.approx([n / 40 for n in range(1, 31)], abs=0.001)


def test_choosing_what_the_charts_show(browser, compared):
    browser.open(compared)
    middle, label = browser.run("""
        const plot = document.querySelector(".plot");
        const label = [...plot.children].find(text => text.textContent.trim() === "15");
        return [plot.clientWidth / 2, label.x.baseVal[0].value]""")
    browser.point_at(".plot", x=round(label - middle))
    assert "good/run 0.375 step 15" in card(browser, "Reward")
    browser.choose("#environment", "code")
    assert "good/run −30 step 30 bad/run not recorded" in card(browser, "Reward · code")
    browser.choose("#axis", "time in steps")
    assert "10 min" in browser.texts(".plot text")
    browser.choose("#metric", "rl/failed_share")
    assert "bad/run 0 step 20" in browser.texts("#any-chart")[0]
    browser.click("#runs article:first-child input")
    assert "good/run" not in browser.texts("#curves")[0] and "--grpo-kl-beta is 0" in card(browser, "KL")
    browser.click("#runs article:last-child input")
    assert browser.texts(".plot") == []


def test_browsing_groups(browser, compared):
    browser.open(compared)
    assert browser.texts(".asked") == ["Question 0?", "Question 1?", "Question 2?"]
    best, worst = browser.texts("details[open] .response")
    assert best == (
        "reward 1 advantage +0.5 format 0.25 answer 0.75 assistant turn 1 6*7= tool error 42 assistant turn 2 branch 1 "
        "→ add() right 3 tokens 2 turns 2 branches 1 tool call 1 tool error"
    )
    assert re.fullmatch("reward 0 advantage −0.5 a{1000} 3,000 characters left out a{1000} cut off 3 tokens", worst)
    browser.click("details:last-child summary")
    browser.click("details:nth-child(2) summary")
    assert len(browser.texts("details[open]")) == 1 and "Answer worth None." in browser.texts("details[open]")[0]
    for label, group in (("equal rewards", 0), ("unequal rewards", 1), ("cut off", 1), ("unscored", 2)):
        browser.choose("#filter", label)
        assert browser.texts(".asked") == [f"Question {group}?"]
    assert "timed out failed filtered out" in browser.texts(".response")[0]
    browser.choose("#filter", "all groups")
    browser.choose("#file", "evaluation, step 30")
    assert browser.texts(".response") == ["reward 1 Answer worth 1. 3 tokens"]
    browser.choose("#run", "bad/run")
    assert browser.texts("#group-count") == ["This run has no rollout files."] and browser.texts("details") == []


def test_by_keyboard_alone(browser, compared):
    def tab_to(selector):
        for _ in range(40):
            browser.press(TAB)
            assert browser.run("return getComputedStyle(document.activeElement).outlineStyle") == "solid"
            if browser.run("return document.activeElement.matches(arguments[0])", selector):
                return
        pytest.fail(f"Tab does not reach {selector}")

    browser.open(compared)
    tab_to(".plot")
    for keys, reading in ((LEFT, "0.725 step 29"), (HOME + LEFT + RIGHT, "0.05 step 2"), (END + RIGHT, "0.75 step 30")):
        browser.press(keys)
        assert f"good/run {reading}" in card(browser, "Reward")
    tab_to("#filter")
    browser.press(DOWN)
    assert browser.texts(".asked") == ["Question 1?"]
    browser.press(HOME + TAB + "WORTH 1")
    assert browser.texts(".asked") == ["Question 0?"]
    browser.press(TAB + ENTER)
    assert browser.texts("details[open]") == []
    browser.press(ENTER)
    assert len(browser.texts("details[open] .response")) == 2


def test_text_stays_text(browser, hostile):
    browser.open(hostile)
    browser.click("#environment option:nth-child(2)")
    browser.click("#metric option:nth-child(1)")
    expected = f"{MARKUP}U+202Egnp.exeU+0000U+001B[31mU+2028U+DC80"
    places = ".asked", ".prompt pre", ".response pre", ".response .bad pre", ".other .role", ".findings bdi", "#any h3"
    for selector in (*places, "#main-charts h3 bdi", ".tiles bdi", ".facts bdi"):
        assert expected in browser.texts(selector), selector
    assert browser.texts("#runs h2")[0].startswith("<img src=x onerror=window.ran=1>U+202E")
    assert browser.run("return [window.ran, document.images.length, document.scripts.length]") == [None, 0, 2]
    unseen = r"/[\0-\x08\x1b\u202e\u2028\udc80]/u"
    assert not browser.run(f"return {unseen}.test(document.title + document.querySelector('main').outerHTML)")
    browser.choose("#metric", "__proto__")
    assert "1 step 2 plain not recorded" in browser.texts("#any-chart")[0]


def test_the_policy_stops_what_the_page_did_not_bring(browser, compared, tmp_path):
    (tmp_path / "near.js").write_text("window.ran = 1")
    (tmp_path / "near.css").write_text("body { display: none }")
    added = "<script>window.ran = 1</script><script src=near.js></script><link rel=stylesheet href=near.css>"
    (page := tmp_path / "page.html").write_text(compared.read_text().replace("</main>", f"{added}</main>"))
    browser.open(page)
    assert browser.run("return [window.ran, getComputedStyle(document.body).display]") == [None, "block"]
    assert sum("Content Security Policy" in line for line in browser.complaints()) == 3


@pytest.mark.parametrize("width", [320, 768, 1280])
@pytest.mark.parametrize("page", ["compared", "hostile"])
def test_nothing_overflows(browser, request, page, width):
    browser.open(request.getfixturevalue(page), width=1000)
    browser.resize(width)
    assert (
        browser.run("""
        return new Promise(done => requestAnimationFrame(() => requestAnimationFrame(done))).then(() =>
          [...document.querySelectorAll("body *:not(option, .unseen)")].filter(node => {
            const [own, card] = [node, node.closest(".card") ?? document.body].map(n => n.getBoundingClientRect());
            return own.width && (own.right > card.right + 1 || own.left < card.left - 1);
          }).map(node => node.outerHTML.slice(0, 99)))""")
        == []
    )


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_text_has_contrast(browser, compared, scheme):
    def luminance(colour):  # WCAG 2
        channels = (c / 255 / 12.92 if c <= 10 else ((c / 255 + 0.055) / 1.055) ** 2.4 for c in colour[:3])
        return sum(weight * c for weight, c in zip((0.2126, 0.7152, 0.0722), channels, strict=True))

    browser.open(compared, scheme=scheme)
    pairs = browser.run("""
        const canvas = new OffscreenCanvas(1, 1).getContext("2d", { willReadFrequently: true });
        const paint = (colour) => {
          canvas.fillStyle = colour;
          canvas.fillRect(0, 0, 1, 1);
          return [...canvas.getImageData(0, 0, 1, 1).data];
        };
        const behind = (node) => node && (behind(node.parentElement), paint(getComputedStyle(node).backgroundColor));
        return [...document.querySelectorAll("body *:not(script, option, svg *)")]
          .filter(node => [...node.childNodes].some(child => child.data?.trim()))
          .map(node => [behind(node), paint(getComputedStyle(node).color)])""")
    assert len(pairs) > 100
    for behind, ink in ((luminance(behind), luminance(ink)) for behind, ink in pairs):
        assert (behind > ink) == (scheme == "light") and (max(behind, ink) + 0.05) / (min(behind, ink) + 0.05) >= 4.5


@pytest.mark.parametrize(
    ("lines", "charts"),
    [
        pytest.param([], 0, id="just started"),
        pytest.param([{"iteration": 0} | scores("sums", 0.5)], 2, id="evaluation only"),
        pytest.param(
            [{"iteration": 1, "rl/reward_mean": 0, "time/step": 2, "time/generate": 1}], 3, id="rollouts only"
        ),
        pytest.param([dict.fromkeys(step(1)) | {"iteration": 1}], 11, id="nothing finite"),
        pytest.param([step(n, reward_mean=(-1e38) ** n, logprob_mismatch_mean=0) for n in (1, 2)], 11, id="extremes"),
        pytest.param([step(n, 2000) for n in range(1, 2000)], 11, id="long"),
    ],
)
def test_runs_that_lack_things(browser, tmp_path, lines, charts):
    browser.open(report(tmp_path / "page.html", write_run(tmp_path / "run", lines)))
    for axis in ("time in steps", "steps"):
        browser.choose("#axis", axis)
        assert len(browser.texts(".plot")) == charts and len(browser.texts(CARDS)) == 10
        assert not re.search(r"undefined|null|NaN(?! or)|Infinity|∞", browser.texts("main")[0])


def test_a_score_shows_its_interval(browser, tmp_path):
    lines = [{"iteration": number} | scores("sums", 0.5) for number in (0, 9)]
    browser.open(report(tmp_path / "page.html", write_run(tmp_path / "run", lines)))
    assert card(browser, "Evaluation").endswith("50% 45% to 55%, step 9")
    box = "return [...document.querySelectorAll(arguments[0])].map(n => [n.getBBox().y, n.getBBox().height])"
    ((_, height),), grid = browser.run(box, "#curves .band"), browser.run(box, "#curves .grid")
    assert browser.texts("#curves text")[len(grid) - 1] == "60%"
    assert height / (grid[0][0] - grid[-1][0]) == pytest.approx(10 / 60, abs=0.01)

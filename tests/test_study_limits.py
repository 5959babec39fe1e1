"""Study files past the stated limits, and damaged at random. STITCHRL_FUZZ_SECONDS lengthens the fuzz."""

import os
import random
import re
import time
from itertools import count

import pytest
from tasks import valve_log

import stitchrl
from stitchrl.studies.spec import read_spec

STUDY = """seeds = [0, 1]
episodes = 4
max_steps = 9
out = "out"
device = "cpu"
estimate = { discount = 0.9 }
settings = { steps = 10 }
baseline = "DT"
[logs.a]
data = "log"
env = "ValveContinuous-v0"
env_settings = { max_episode_steps = 3 }
holdout = 0.5
reference_returns = [-1500, 0]
[logs.b]
data = ["log.csv"]
episode = "shift"
reward = "reward / 2"
[[methods]]
algo = "bc"
grid = { hidden = [[4], [8]] }
logs = ["a", "b"]
[[methods]]
label = "DT"
algo = "dt"
settings = { width = 4, layers = 1, context = 2 }
variants = [{}, { label = "high", target_return = { a = 0, b = -5 } }]
"""
VALUES = [
    *["0", "-1", "1", "0.5", "-0.0", "1e308", "inf", "nan", "true", "9" * 30, "0x" + "f" * 5000, "1979-05-27"],
    *['""', '" "', '"a"', '"."', '"$"', '"${"', '"*"', '"["', '"a:b:c"', r'"\u0000"', r'"\u001b[2J"'],
    f'"{"x" * 5000}"',
    *["[]", "[[]]", "[0, 0]", '["a", 1]', "[{}]", "[1e308, -1e308]", "{}", "{ a = 1 }", '{ a = "log" }', '{ "" = [] }'],
]  # fmt: skip


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    valve_log("continuous", steps=30).save(folder / "log")
    rows = [f"{step // 3},{step * 7 % 11},{step * 0.37 % 1},{step % 4}" for step in range(30)]
    (folder / "log.csv").write_text("\n".join(["shift,pressure,action,reward", *rows]))
    return folder / "study.toml"


def grid(keys, values):
    return "{ " + ", ".join(f"key{key} = {list(range(values))}" for key in range(keys)) + " }"


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("{ hidden = [[4], [8]] }", grid(6, 17), r"methods\[0\]: .* 20,000 results .* to 96,550,276"),
        ("{ hidden = [[4], [8]] }", grid(20_000, 2), "far more"),
        ("[{}, ", f"[{grid(6, 17)}, ", r"methods\[1\]: .* 20,000 results"),
        ("[0, 1]", str(list(range(100_000))), "20,000 results"),
        ("[0, 1]", f"[{2**64}]", r"seeds\[0\]: should be less than"),
        ("[[4], [8]]", "[" * 20 + "]" * 20, "nested 16 deep"),
        ("[[4], [8]]", "[" * 5000 + "]" * 5000, "nested 16 deep"),
        ("max_steps", "a." * 100_000 + "a", "nested 16 deep"),
        ("[[4], [8]]", f'["{"x" * 1000}"]', "label of over 1,000 characters"),
        ('"out"', f'"{"x" * 5000}"', "out: .* is not a path"),
        ("max_steps", "#" * 1_000_000, "1,000,000 bytes"),
    ],
    ids=lambda text: text[:16],
)
def test_a_file_past_a_limit_is_refused(file, old, new, message):
    file.write_text(STUDY.replace(old, new))
    with pytest.raises(stitchrl.StitchError, match=message):
        stitchrl.study(file, check=True)


def test_a_study_at_the_limit_is_read(file):
    file.write_text(STUDY.replace("[[4], [8]]", str(list(range(4998)))))
    assert sum(4 * method.count_rows() for method in read_spec(file).methods) == 20_000


def damaged(text, draw):
    lines = text.splitlines()
    place, other = draw.randrange(len(lines)), draw.randrange(len(lines))
    match draw.randrange(8):
        case 0:
            del lines[place]
        case 1:
            lines.insert(other, lines.pop(place))
        case 2:
            at = draw.randrange(len(text))
            return text[:at] + draw.choice("[]{}\"'=,.#\n\\\0é") + text[at + draw.randrange(3) :]
        case 3:
            word, new = draw.choices(re.findall(r"[a-z_]+", text), k=2)
            return text.replace(word, new, 1)
        case _:
            found = draw.choice(
                list(re.finditer(r'(?<== )(\[[^\[\]\n]*\]|{[^{}\n]*})|"[^"\n]*"|-?[\d.]+', text))
            )
            return text[: found.start()] + draw.choice(VALUES) + text[found.end() :]
    return "\n".join(lines)


def test_a_damaged_file_is_planned_or_refused(file):
    file.write_text(STUDY)
    assert len(stitchrl.study(file, check=True).results) == 16
    deadline, planned = time.monotonic() + float(os.environ.get("STITCHRL_FUZZ_SECONDS", "0")), 0
    for seed in count():
        if seed >= 60 and time.monotonic() > deadline:
            break
        draw, text = random.Random(seed), STUDY
        for _ in range(draw.choice([1, 1, 2, 3])):
            text = damaged(text, draw)
        file.write_text(text, encoding="utf-8")
        try:
            planned += bool(stitchrl.study(file, check=True, quiet=True).table.markdown())
        except stitchrl.StitchError:
            pass
        except Exception as error:
            error.add_note(f"The seed is {seed}:\n{text[:2000]}")
            raise
    assert 0 < planned < seed and not file.with_name("out").exists()

"""Extract the shell examples from a page, and scale each down to a test's size."""

import re
import shlex
from pathlib import Path

from ksd_tf.cli.parser import COMMANDS
from ksd_tf.config import resolve
from ksd_tf.config.image_spec import ImageSpec
from ksd_tf.config.settings import Settings

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SEPARATORS = {"&&", "||", "&", ";", "|", ">"}
ENTRY_POINTS = {"ksd-tf": [], "ksd_tf": [], "train.py": ["train"], "tune.py": ["tune"]}
SMALL_BUDGET = {"steps": 2, "max_minutes": 1e-5}
# Each replaces the example's value or the default. None of them causes a download.
SMALL_VALUES = {
    "width": 4,
    "batch_size": 4,
    "latent_size": 8,
    "precision": "float32",
    "feature_discriminator": "none",
    "features": "builtin",
    "weights": None,
    "lpips": False,
    "lpips_weights": None,
    "lpips_heads": None,
    "trials": 2,
    "finalists": 1,
}
MAX_COUNT, MAX_SIZE = 12, 48


def read_code_blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)


def split_commands(script):
    """Yield the ksd-tf arguments of each command. Environment variables and hosts are dropped."""
    for line in script.replace("\\\n", " ").splitlines():
        words = [*shlex.split(line, comments=True), ";"]
        while words:
            end = next(index for index, word in enumerate(words) if word in SEPARATORS)
            command, words = words[:end], words[end + 1 :]
            start = next((i for i, word in enumerate(command) if word in ENTRY_POINTS), None)
            if start is not None and "install" not in command[:start]:
                yield [*ENTRY_POINTS[command[start]], *command[start + 1 :]]


def read_shell_examples(page):
    return [
        arguments
        for script in read_code_blocks(page, "(?:sh|bash|shell|console)")
        for arguments in split_commands(script)
    ]


def scale_down(command_name, flags):
    """Return `flags` for a short run with no download. A budget stays of the same kind."""
    configs = COMMANDS[command_name].configs
    fields = {name for config in configs for name in config.model_fields}
    values = resolve.merge_overrides(flags, flags.get("config"))
    searched = values.get("space", {}).keys()
    small = {name: v for name, v in SMALL_VALUES.items() if name in fields - searched}
    small |= {name: value for name, value in SMALL_BUDGET.items() if name in values}
    for name in fields & {"count", "real_count"}:
        if name in values or command_name != "sample":  # there, it excludes other options
            small[name] = min(int(values.get(name, MAX_COUNT)), MAX_COUNT)
    small |= {"steps": 2} if command_name == "project" else {}
    small |= {"seconds": 0.5} if "seconds" in values else {}
    if "resolution" in values:
        height, width, _ = ImageSpec.from_resolution(values["resolution"])
        longest = MAX_SIZE if height != width else 32
        sizes = (
            max(size * longest // max(height, width) // 16, 1) * 16 for size in (width, height)
        )
        small["resolution"] = "{}x{}".format(*sizes) if max(height, width) > 16 else 16
    if Settings in configs:
        small |= {name: 1 for name in ("replicas", "accumulation_steps") if name in values}
        small |= {"seeds": 1} if "seeds" in fields else {}
        if command_name == "compare":  # the last loss is the least like the default
            losses = values.get("losses", ["hinge"])
            small["losses"] = re.split("[ ,]", " ".join(losses))[-1:]
    return {name: value for name, value in (flags | small).items() if value is not None}

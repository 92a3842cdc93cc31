"""Write the example's data: one shape in each picture, and always the same question about its colour.

Each colour is equally common, so a model that does not look is right one time in six at best.
"""

import json
import random
from pathlib import Path

from PIL import Image, ImageDraw

COLOURS = ("red", "green", "blue", "yellow", "purple", "orange")
QUESTION = "<image>What color is the shape? Answer with one word."
SIDE = 256


def draw(colour: str, rng: random.Random) -> Image.Image:
    picture, radius = Image.new("RGB", (SIDE, SIDE), "white"), rng.randrange(40, 90)
    centre = [rng.randrange(radius, SIDE - radius) for _ in "xy"]
    corners = rng.choice([3, 4, 5, 60])
    ImageDraw.Draw(picture).regular_polygon((*centre, radius), corners, rng.randrange(360), fill=colour)
    return picture


def main() -> None:
    folder, rng = Path(__file__).parent, random.Random(0)
    (folder / "pictures").mkdir(exist_ok=True)
    for name, count in (("colours", 240), ("colours_eval", 48)):
        with (folder / f"{name}.jsonl").open("w") as file:
            for number in range(count):
                colour, path = COLOURS[number % len(COLOURS)], f"pictures/{name}_{number}.png"
                draw(colour, rng).save(folder / path)
                print(json.dumps({"prompt": QUESTION, "images": [path], "answer": colour}), file=file)


if __name__ == "__main__":
    main()

"""SmolVLM's time to the first token for a 1,024 by 768 picture, in cuca or in transformers.

python tests/benchmarks/first_token.py cuca [--device cuda] [--quantize f16]
python tests/benchmarks/first_token.py transformers [--device cuda]    # needs torch and torchvision

Each run gets a new picture, as a Pillow image, and counts its preparation. A GPU is warmed up
first. transformers runs in float32 on the CPU and in bfloat16 on a GPU.
"""

import argparse
import statistics
import time

from PIL import Image, ImageDraw

SOURCE = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = {"type": "text", "text": "What colour is the circle?"}


def picture(number, size):
    image = Image.new("RGB", size, (255, 255, 255 - number))
    ImageDraw.Draw(image).circle((size[0] / 2, size[1] / 2), size[1] / 3, fill="red")
    return image


def conversation(image):
    return [{"role": "user", "content": [{"type": "image", "image": image}, QUESTION]}]


def with_cuca(args):
    import cuca

    model = cuca.load(SOURCE, device=args.device, quantize=args.quantize, threads=args.threads)

    def follow_up(image):
        turns = conversation(image)
        turns.append((reply := model.chat(turns, max_tokens=8, temperature=0)).message)
        usage = model.chat(
            [*turns, {"role": "user", "content": "And the rest?"}], max_tokens=1
        ).usage
        print(f"{reply.text!r}; then {usage.cached_tokens} of {usage.prompt_tokens} cached")

    return (
        lambda image: model.chat(conversation(image), max_tokens=1).usage.prompt_tokens,
        follow_up,
    )


def with_transformers(args):
    import torch
    from transformers import AutoModelForImageTextToText, AutoProcessor

    torch.set_num_threads(args.threads or torch.get_num_threads())
    dtype = torch.float32 if args.device == "cpu" else torch.bfloat16
    processor = AutoProcessor.from_pretrained(SOURCE)
    model = AutoModelForImageTextToText.from_pretrained(SOURCE, dtype=dtype).to(args.device)

    def first_token(image):
        text = processor.apply_chat_template(conversation(image), add_generation_prompt=True)
        inputs = processor(text=text, images=[image], return_tensors="pt").to(args.device, dtype)
        return len(model.generate(**inputs, max_new_tokens=1, do_sample=False)[0].tolist()) - 1

    return first_token, lambda image: None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=["cuca", "transformers"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--quantize")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--runs", type=int, default=5)
    args = parser.parse_args()
    first_token, follow_up = (with_cuca if args.engine == "cuca" else with_transformers)(args)
    if args.device != "cpu":
        first_token(picture(255, (1024, 768)))
    times = []
    for number in range(args.runs):
        image = picture(number, (1024, 768))
        wall, processor = time.perf_counter(), time.process_time()
        tokens = first_token(image)
        times.append((time.perf_counter() - wall, time.process_time() - processor))
    wall, processor = map(statistics.median, zip(*times, strict=True))
    print(f"{tokens} prompt tokens: {wall:.3f} s, and {processor:.3f} s of processor time")
    follow_up(image)


if __name__ == "__main__":
    main()

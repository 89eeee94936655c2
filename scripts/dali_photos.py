"""DALI's row of bench_photos.py. It runs in a process of its own, so that its noise and any crash stay there.

python scripts/dali_photos.py < JOB.json
"""

import json
import sys
import time

from nvidia.dali import fn, pipeline_def, types

HARDWARE_SHARES = (0.65, 0.8, 0.9)
WARM_UP, BATCHES = 10, 60


@pipeline_def(device_id=0)
def pipeline(job: dict, share: float):
    files, _ = fn.readers.file(files=job["paths"], random_shuffle=True)
    crops = fn.decoders.image_random_crop(files, device="mixed", hw_decoder_load=share)
    images = fn.resize(crops, size=[job["side"]] * 2, antialias=True)
    jitter = job["jitter"]
    draws = {name: fn.random.uniform(range=[1 - x, 1 + x]) for name, x in jitter.items() if name != "hue"}
    hue = fn.random.uniform(range=[-360 * jitter["hue"], 360 * jitter["hue"]])
    mean, std = ([255 * x for x in job[name]] for name in ("mean", "std"))
    return fn.crop_mirror_normalize(
        fn.color_twist(images, hue=hue, **draws),
        mirror=fn.random.coin_flip(),
        mean=mean,
        std=std,
        dtype=types.FLOAT16,
    )


def seconds(pipe, batches: int) -> float:
    start = time.perf_counter()
    for _ in range(batches):
        (images,) = pipe.run()
    images[0].as_cpu()  # waits for the GPU
    return time.perf_counter() - start


def measure(job: dict, share: float) -> dict:
    pipe = pipeline(job, share, batch_size=job["batch_size"], num_threads=job["threads"])
    pipe.build()
    first = seconds(pipe, 1)
    seconds(pipe, WARM_UP)
    return {"ms": 1000 * seconds(pipe, BATCHES) / BATCHES, "first_call_s": first, "images": job["batch_size"]}


if __name__ == "__main__":
    job = json.load(sys.stdin)
    best = min((measure(job, share) for share in HARDWARE_SHARES), key=lambda row: row["ms"])
    print(f"\n{json.dumps(best)}", flush=True)

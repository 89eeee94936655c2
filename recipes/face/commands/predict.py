"""``fulgurite predict``: an embedding for each image, beside its name."""

from ...config.planning import Plan
from ...inference.inputs import DESCRIPTION, UNREADABLE, Inputs, require_finite
from ...inference.network import Network
from ...inference.npy_writer import npy_writer
from ...inference.results import incremental_results, write_description

EMBEDDINGS, NAMES = "embeddings.npy", "names.npy"


def predict(plan: Plan) -> None:
    """Embed the input, writing each batch's rows straight to disk."""
    with incremental_results(plan, (EMBEDDINGS, NAMES, UNREADABLE, DESCRIPTION)) as draft:
        folder, network = draft.folder, Network(plan)
        network.place(plan.config["trainer"])
        inputs = Inputs(plan, plan.config["landmarks"], network.embed)
        about = {"mirror": network.mirror, "landmarks": plan.config["landmarks"], "align": inputs.are_photos}
        write_description(folder / DESCRIPTION, plan, {"image_folder": str(inputs.files.folder)} | about)
        longest = max(len(inputs.files.name(index)) for index in range(len(inputs.files)))
        with (
            npy_writer(folder / EMBEDDINGS, "<f4", network.embedding_size) as add_embeddings,
            npy_writer(folder / NAMES, f"<U{longest}") as add_names,
        ):
            for names, pixels in inputs.batches():
                require_finite(embeddings := network.embed(pixels), names)
                add_names(names)  # first, so that no embedding is ever without its name
                add_embeddings(embeddings)
                draft.images += len(names)
        write_description(folder / DESCRIPTION, plan, inputs.report_unreadable(folder) | about)
        print(f"{draft.images:,} embeddings of {network.embedding_size} numbers.")

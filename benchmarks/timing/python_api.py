"""Runs a job through Cutline's Python API under `worker.py`, and returns the JSON that the command would print."""

import cutline


def create_runner(job):
    model = cutline.load(job.get("model")) if job["task"] in ("caption", "evaluate", "explain") else None
    library = cutline.Library(job["directory"]) if job["task"] in ("index", "search") else None

    def run_job(job):
        match job["task"]:
            case "caption":
                return [{"caption": result.caption} for result in model.caption(job["directory"])]
            case "train":
                trained = cutline.train(job["table"], job["out"], recipe="fast", set=job["set"], overwrite=True)
                return dict(trained.training)
            case "evaluate":
                return cutline.evaluate(job["table"], model=model).to_json()
            case "score":
                return cutline.score(*job["files"]).to_json()
            case "index":
                return len(cutline.Library(job["directory"], model=library.dual_encoder))
            case "search":
                return [{"image": hit.image} for hit in library.search(job["query"], nearest=True)]
            case "explain":
                return cutline.explain(job["images"][0], model=model, text=job["text"]).to_json()
            case "inspect":
                return cutline.inspect(job["table"]).to_json()

    return lambda job: {"json": run_job(job)}

"""Plain FastAPI on uvicorn, with eager torch."""

import json
import os

import uvicorn
from fastapi import FastAPI, Request
from fastapi.concurrency import run_in_threadpool

from benchmarks.serving.baselines._eager import EagerModel

ROUTE = "/predict"


def list_configs(cpu_count: int) -> list[dict[str, object]]:
    return [
        {"worker_count": 1, "thread_count": cpu_count, "use_thread_pool": True},
        {"worker_count": cpu_count, "thread_count": 1, "use_thread_pool": True},
        {"worker_count": cpu_count, "thread_count": 1, "use_thread_pool": False},
    ]


def run_server(port: int, worker_count: int, thread_count: int, use_thread_pool: bool) -> None:
    os.environ["BASELINE_CONFIG"] = json.dumps([thread_count, use_thread_pool])
    options = {"workers": worker_count, "access_log": False, "timeout_worker_healthcheck": 60}
    uvicorn.run(f"{__name__}:create_app", factory=True, port=port, **options)


def create_app() -> FastAPI:
    thread_count, use_thread_pool = json.loads(os.environ["BASELINE_CONFIG"])
    model = EagerModel(thread_count)
    app = FastAPI()

    @app.post(ROUTE)
    async def predict(request: Request) -> dict[str, object]:
        image = await request.body()
        return (
            await run_in_threadpool(model.predict_image, image)
            if use_thread_pool
            else model.predict_image(image)
        )

    return app

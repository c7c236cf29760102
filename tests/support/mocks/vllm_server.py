"""A stand-in for vLLM 0.36 on loopback, which samples from a real model through transformers.

Its routes, defaults and status codes are those of vLLM's source. Like vLLM, it can report log-probabilities from before
the temperature, and accepts an adapter whose keys match no module.
"""

import argparse
import copy
import json
import os
import sys
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, TopKLogitsWarper, TopPLogitsWarper
from transformers.pytorch_utils import Conv1D

DEV_ROUTES = ("/collective_rpc", "/reset_prefix_cache", "/weight_info", "/update_weight_version")


class RejectedError(Exception):
    """Its arguments are a status code and a message."""


class MockVllm:
    """The server's state. `noise` changes its logits as another precision would, by that standard deviation."""

    def __init__(self, root, *, processed=True, dev_mode=True, max_lora_rank=16, max_length=2048, noise=0.0, key=None):
        self.root = str(root)
        self.name = "served"
        self.processed = processed
        self.dev_mode = dev_mode
        self.max_lora_rank = max_lora_rank
        self.max_length = max_length
        self.noise = noise
        self.key = key
        self.skipped_modules = ()
        self.requests = []
        self.intercept = lambda route, body, respond: respond()
        self.lock = threading.RLock()
        self.restart()

    def restart(self):
        with self.lock:
            self.model = self.load(self.root)
            self.version = "default"
            self.adapters = {}

    @staticmethod
    def load(folder):
        model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
        assert not report["missing_keys"] and not report["unexpected_keys"], report
        return model.eval()

    def list_calls(self, route):
        return [body for called, body in self.requests if called == route]

    def respond(self, route, body):
        if route in DEV_ROUTES and not self.dev_mode:
            raise RejectedError(404, "Not Found")
        with self.lock, torch.no_grad():
            return getattr(self, route.removeprefix("/v1").strip("/"))(**body)

    def health(self):
        return {}

    def models(self):
        base = {"id": self.name, "root": self.root, "parent": None, "max_model_len": self.max_length}
        return {"data": [base, *({"id": name, "parent": self.name} for name in self.adapters)]}

    def weight_info(self):
        return {"weight_version": self.version}

    def update_weight_version(self, new_version):
        self.version = new_version
        return {"success": True}

    def reset_prefix_cache(self):
        return {"success": True}

    def collective_rpc(self, method, kwargs):
        assert method == "reload_weights"
        self.model = self.load(kwargs["weights_path"])
        return {"results": [None]}

    def load_lora_adapter(self, lora_name, lora_path):
        if not self.max_lora_rank:
            raise RejectedError(404, "Not Found")
        if lora_name in self.adapters:
            raise RejectedError(400, f"The lora adapter '{lora_name}' has already been loaded.")
        config = json.loads(Path(lora_path, "adapter_config.json").read_text())
        if config["r"] > self.max_lora_rank:
            raise RejectedError(500, f"LoRA rank {config['r']} is greater than max_lora_rank {self.max_lora_rank}.")
        tensors = load_file(Path(lora_path, "adapter_model.safetensors"))
        model = self.adapters[lora_name] = copy.deepcopy(self.model)
        for name, module in model.named_modules():
            a, b = (tensors.get(f"base_model.model.{name}.lora_{side}.weight") for side in "AB")
            if a is not None and not name.endswith(self.skipped_modules):
                update = config["lora_alpha"] / config["r"] * b @ a
                module.weight += update.T if isinstance(module, Conv1D) else update
        return "Success"

    def unload_lora_adapter(self, lora_name):
        if self.adapters.pop(lora_name, None) is None:
            raise RejectedError(404, f"The lora adapter '{lora_name}' cannot be found.")
        return "Success"

    def completions(self, model, prompt, seed, max_tokens=16, stop_token_ids=(), ignore_eos=False, **options):
        if model != self.name and model not in self.adapters:
            raise RejectedError(404, f"The model `{model}` does not exist.")
        if len(prompt) + max_tokens > self.max_length:
            raise RejectedError(400, f"This model's maximum context length is {self.max_length} tokens.")
        lm = self.adapters.get(model, self.model)
        stops = {*stop_token_ids, *([] if ignore_eos else [lm.config.eos_token_id])}
        generator = torch.Generator().manual_seed(seed)
        ids, log_probs, cache = [], [], None
        while len(ids) < max_tokens and not stops.intersection(ids[-1:]):
            output = lm(torch.tensor([ids[-1:] or prompt]), past_key_values=cache, use_cache=True)
            cache = output.past_key_values
            token, log_prob = self.draw(output.logits[:, -1], generator, **options)
            ids.append(token)
            log_probs.append(log_prob)
        spans = [{"version": self.version, "start": 0, "end": len(ids)}]
        choice = {
            "token_ids": ids if options.get("return_token_ids") else None,
            "prompt_token_ids": prompt if options.get("return_token_ids") else None,
            "logprobs": None if options.get("logprobs") is None else {"token_logprobs": log_probs},
            "finish_reason": "stop" if ids[-1] in stops else "length",
            "weight_versions": spans if options.get("return_weight_versions") else None,
        }
        return {"model": model, "choices": [choice]}

    def draw(self, raw, generator, temperature=0.6, top_k=20, top_p=0.9, **others):
        """The defaults stand for those of a model's generation config."""
        raw = raw + self.noise * torch.randn(raw.shape, generator=generator)
        logits = raw / (temperature or 1)
        logits = TopKLogitsWarper(top_k)(None, logits) if top_k else logits
        logits = TopPLogitsWarper(top_p)(None, logits) if top_p < 1 else logits
        token = int(torch.multinomial(logits.softmax(-1), 1, generator=generator) if temperature else logits.argmax())
        return token, (logits if self.processed else raw).log_softmax(-1)[0, token].item()


class Listener(ThreadingHTTPServer):
    """A server that takes a whole batch's connections at once."""

    request_queue_size = 256


def listen(mock, port=0):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
            mock.requests.append((self.path, body))
            try:
                if mock.key and self.path.startswith("/v1") and self.headers["Authorization"] != f"Bearer {mock.key}":
                    raise RejectedError(401, "Unauthorized")
                status, result = 200, mock.intercept(self.path, body, lambda: mock.respond(self.path, body))
            except RejectedError as error:
                status, result = error.args[0], {"error": {"message": error.args[1]}}
            except ConnectionResetError:
                return
            content = result if isinstance(result, bytes) else json.dumps(result).encode()
            with suppress(OSError):  # the client has given up
                self.send_response(status)
                self.send_header("Content-Length", str(len(content)))
                self.end_headers()
                self.wfile.write(content)

        def do_GET(self):
            self.do_POST()

        def log_message(self, *arguments):
            pass

    return Listener(("127.0.0.1", port), Handler)


@contextmanager
def serve(root, **options):
    """Yields a running mock, whose `keys` are the overrides that use it."""
    mock = MockVllm(root, **options)
    with listen(mock) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        mock.keys = ("sampler=vllm", f"sampler.url=http://127.0.0.1:{server.server_port}")
        try:
            yield mock
        finally:
            server.shutdown()


def install_as_vllm(folder):
    """Returns a Python in which `vllm serve` runs the mock. Each start adds a line to `starts.jsonl` in the folder."""
    package = Path(folder, "vllm", "entrypoints", "cli").absolute()
    package.mkdir(parents=True)
    (package / "main.py").write_text(f"from {__name__} import main\nmain({str(package.parents[2])!r})\n")
    python = package.parents[2] / "python"
    paths = os.pathsep.join(map(str, [python.parent, Path(__file__).parents[3]]))
    python.write_text(f'#!/bin/sh\nPYTHONPATH="{paths}" exec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    return python


def main(folder):
    parser = argparse.ArgumentParser()
    parser.add_argument("command", choices=["serve"])
    parser.add_argument("model")
    for name in ("host", "dtype", "generation-config", "logprobs-mode", "served-model-name"):
        parser.add_argument(f"--{name}")
    for name in ("port", "max-model-len", "tensor-parallel-size"):
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--max-lora-rank", type=int, choices=[1, 8, 16, 32, 64, 128, 256, 320, 512], default=16)
    parser.add_argument("--enable-lora", action="store_true")
    parser.add_argument("--enforce-eager", action="store_true")
    options = parser.parse_args()
    with Path(folder, "starts.jsonl").open("a") as file:
        print(json.dumps({"pid": os.getpid(), **vars(options)}), file=file)
    takes_adapters = options.enable_lora and os.environ.get("VLLM_ALLOW_RUNTIME_LORA_UPDATING")
    mock = MockVllm(
        options.model,
        processed=options.logprobs_mode == "processed_logprobs",
        dev_mode=bool(os.environ.get("VLLM_SERVER_DEV_MODE")),
        max_lora_rank=options.max_lora_rank if takes_adapters else 0,
        max_length=options.max_model_len,
        key=os.environ.get("VLLM_API_KEY"),
    )
    mock.name = options.served_model_name
    assert options.host == "127.0.0.1"
    listen(mock, options.port).serve_forever()

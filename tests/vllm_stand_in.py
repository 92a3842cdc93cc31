"""A loopback server with vLLM's routes, which samples from a transformers model, and to which accidents can happen."""

import base64
import contextlib
import copy
import io
import json
import math
import re
import socket
import sys
import threading
from collections import Counter, defaultdict
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import PIL.Image
import torch
import transformers
from safetensors.torch import load_file


class HangUp(Exception):
    pass


class Refusal(Exception):
    """With a status and a message."""


class RawReply(Exception):
    """With a status, and the pieces of a body that is not vLLM's."""


def logits_with_images(model, seen, tokens):
    """As in `generate`: the prompt with its pixels, and then the rest from the cache, where no token is special."""
    count = seen["input_ids"].shape[1]
    assert seen["input_ids"].tolist() == [tokens[:count]]
    first = model(**seen, use_cache=True)
    if count == len(tokens):
        return first.logits[0]
    cache = {name: value for name, value in first.items() if isinstance(value, transformers.Cache)}
    return torch.cat([first.logits[0], model(torch.tensor([tokens[count:]]), **cache).logits[0]])


def logprobs_of(model, tokens, temperature=1.0, seen=None):
    """[tokens, vocabulary]: row i is for the token after the ith. `seen` is the processor's output for their start."""
    with torch.no_grad():
        if seen is not None:
            return (logits_with_images(model, seen, tokens) / temperature).log_softmax(-1)
        return (model(torch.tensor([tokens]), use_cache=False).logits[0] / temperature).log_softmax(-1)


def in_memory(tensors, model):
    """From the names in a model's files. vLLM too reads Nemotron-H's "backbone" as "model", and stacks experts."""
    named, experts, own_names = {}, defaultdict(dict), model.state_dict().keys()
    for name, tensor in tensors.items():
        name = re.sub(r"^backbone\.", "model.", name)
        if name not in own_names and (found := re.fullmatch(r"(.*\.experts)\.(\d+)\.(\w+)\.weight", name)):
            experts[f"{found[1]}.{found[3]}"][int(found[2])] = tensor
        else:
            named[name] = tensor
    named |= {name: torch.stack([own[number] for number in range(len(own))]) for name, own in experts.items()}
    for gate in [name for name in experts if name.endswith("gate_proj")]:
        stem = gate.removesuffix("gate_proj")
        named[f"{stem}gate_up_proj"] = torch.cat([named.pop(gate), named.pop(f"{stem}up_proj")], dim=1)
    return named


class StandIn:
    """`before[event]` is called with the event's number, from 1. An event is a route, or "token"."""

    mark = "<image>"

    def __init__(self, folder, logprobs_mode="processed_logprobs", max_length=256, dtype=torch.float32, port=0):
        self.logprobs_mode, self.max_length, self.name = logprobs_mode, max_length, str(folder)
        self.device, self.version = "cuda", "0.32.0"
        self.parallel, self.engines_used = {"data_parallel_size": 1, "data_parallel_size_local": 1}, []
        self.before, self.counts, self.requests, self.loaded, self.receive = {}, Counter(), [], [], None
        self.text = ""  # of every token
        self.scales_out, self.processor_kwargs = True, {}  # --enable-scale-out, --mm-processor-kwargs
        self.returns_masks, self.streams_masks, self.hf_overrides = False, True, {}  # --return-sampling-mask
        self.lora_config, self.variables = None, {}  # --enable-lora and its flags, and the environment
        self.arrivals = []
        """The names in each load of whole weights, in the order in which vLLM would meet them."""
        sees = (Path(folder) / "processor_config.json").exists()
        self._processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil") if sees else None
        kind = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
        self.starting = kind.from_pretrained(folder, dtype=dtype)
        self._lock, self._connections, self._epoch, self._port, self._http = threading.RLock(), set(), 0, port, None
        self._resumed = threading.Condition(self._lock)
        self.start()
        self.url = f"http://127.0.0.1:{self._port}"

    def forget(self):
        """As a new process, with the starting weights."""
        self.model = self._weights = self.starting
        self.label, self._paused = "default", False
        self.adapters, self._received, self._is_kept = {}, None, False

    def enable_lora(self, max_lora_rank=16, target_modules=None):
        self.lora_config = {"max_lora_rank": max_lora_rank, "target_modules": target_modules}
        self.variables = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": True}
        return self

    def start(self):
        self.forget()
        self._http = _Http(("127.0.0.1", self._port), _Handler)
        self._http.stand_in, self._port = self, self._http.server_port
        threading.Thread(target=self._http.serve_forever, args=(0.01,), daemon=True).start()

    def stop(self):
        http, self._http = self._http, None
        if http is not None:
            self._epoch += 1
            http.shutdown()
            http.server_close()
            for connection in list(self._connections):
                with contextlib.suppress(OSError):
                    connection.shutdown(socket.SHUT_RDWR)

    def restart(self):
        self.stop()
        self.start()

    def at(self, event, number, action):
        self.before[event] = lambda count: count == number and action()

    def happen(self, event):
        with self._lock:
            self.counts[event] += 1
            count = self.counts[event]
        self.before.get(event, int)(count)

    def answer(self, route, body, engine=None, query=""):
        match route:
            case "/server_info":
                dtype, transfer = str(self.model.dtype), {"backend": "nccl"} if self.receive else None
                model = {"logprobs_mode": self.logprobs_mode, "max_model_len": self.max_length, "dtype": dtype}
                model |= {"return_sampling_mask": self.returns_masks, "hf_overrides": self.hf_overrides}
                config = {"model_config": model, "device_config": {"device": self.device}}
                config |= {"weight_transfer_config": transfer, "parallel_config": self.parallel}
                config |= {"lora_config": self.lora_config}
                return {"vllm_config": config, "vllm_env": self.variables, "system_env": {"vllm_version": self.version}}
            case "/v1/models":
                return {"data": [{"id": name} for name in (self.name, *self.adapters)]}
            case "/v1/load_lora_adapter" if self.variables:
                self._adapt(body["lora_name"], body["lora_path"])
                raise RawReply(200, [b"Success"])
            case "/v1/unload_lora_adapter" if self.variables:
                del self.adapters[body["lora_name"]]
                raise RawReply(200, [b"Success"])
            case "/weight_info":
                return {"weight_version": self.label}
            case "/update_weight_version":
                self.label = body["new_version"]
            case "/pause" | "/resume":
                with self._lock:
                    self._paused = route == "/pause"
                    self._epoch += self._paused and "mode=keep" not in query
                    self._resumed.notify_all()
                    if "mode=keep" in query or self._is_kept:
                        self.model, self._is_kept = self._weights, self._paused
            case "/collective_rpc" if body["method"] == "reload_weights":
                self.loaded.append(folder := Path(body["kwargs"]["weights_path"]))
                files = sorted(folder.glob("*.safetensors"))
                self._take({name: tensor for file in files for name, tensor in sorted(load_file(file).items())})
            case "/reset_prefix_cache":  # until then, what the old weights computed is in use
                self.model = self._weights
                return {"success": True}
            case "/get_world_size":
                return {"world_size": 2}
            case "/init_weight_transfer_engine":
                self._incoming = self.receive(**body["init_info"])
            case "/start_weight_update":
                if self._received is not None:
                    raise Refusal(500, "an update is open")
                self._received = {}
            case "/update_weights":
                self._unpack(**body["update_info"])
            case "/finish_weight_update":
                received, self._received = self._received, None
                self._take(received, is_whole=False)
            case "/v1/completions":
                self._place(body["prompt"], engine)
                return self._complete(body)
            case "/inference/v1/generate":
                self._place(body["token_ids"], engine)
                return self._generate(body)
            case _:
                raise Refusal(404, "Not Found")
        return {}

    def _place(self, prompt, engine):
        """Unless told the engine, vLLM spreads a burst of requests over all of them, whatever their prompts."""
        is_local = self.parallel.get("data_parallel_hybrid_lb") or self.parallel.get("data_parallel_external_lb")
        count = self.parallel["data_parallel_size_local" if is_local else "data_parallel_size"]
        if engine is not None and not 0 <= int(engine) < count:
            raise Refusal(400, f"there is no engine {engine} among {count}")
        with self._lock:
            self.engines_used.append((prompt, len(self.engines_used) % count if engine is None else int(engine)))

    def _unpack(self, names, dtype_names, shapes):
        """One broadcast of bytes. vLLM 0.32 lays the tensors end to end, and 0.36 starts each at a multiple of 16."""
        dtypes = [getattr(torch, name) for name in dtype_names]
        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in zip(shapes, dtypes, strict=True)]
        packed = self._incoming()
        assert packed.dtype == torch.uint8 and not any(size % 16 for size in sizes[:-1])
        for name, dtype, shape, piece in zip(names, dtypes, shapes, packed.split(sizes), strict=True):
            self._received[name] = piece.view(dtype).view(shape).clone()

    def _take(self, tensors, is_whole=True):
        """vLLM finishes an update that lacks tensors, and only warns."""
        assert self._paused
        self.arrivals.append(list(tensors))
        model = copy.deepcopy(self.starting)
        missing, unexpected = model.load_state_dict(in_memory(tensors, model), strict=False)
        if unexpected or (is_whole and set(missing) - {"lm_head.weight"}):
            raise Refusal(500, "the weights do not fit the model")
        self._weights = model

    def _adapt(self, name, folder):
        import peft

        if name in self.adapters:
            raise Refusal(400, "an adapter of that name is loaded")
        self.adapters[name] = peft.PeftModel.from_pretrained(copy.deepcopy(self._weights), folder).merge_and_unload()

    def _generate(self, body):
        """Each image takes the place of one placeholder, from the first on."""
        if not self.scales_out:
            raise Refusal(403, "Scale-out endpoints are disabled.")
        files = [io.BytesIO(base64.b64decode(part["url"].partition(",")[2])) for part in body.get("content_parts", ())]
        pictures, tokens, end = [PIL.Image.open(file) for file in files], list(body["token_ids"]), 0
        for picture in pictures:
            (own,) = self._processor(text=self.mark, images=[picture], **self.processor_kwargs)["input_ids"]
            start = tokens.index(self._processor.image_token_id, end)
            tokens[start : start + 1], end = own, start + len(own)
        seen = None
        if pictures:
            pixels = self._processor.image_processor([pictures], return_tensors="pt", **self.processor_kwargs)
            seen = {**pixels, "input_ids": torch.tensor([tokens[:end]])}
        flat = {"prompt": tokens, "model": body.get("model"), "stream": body.get("stream"), **body["sampling_params"]}
        flat |= {"cache_salt": body.get("cache_salt")}
        answer = self._complete(flat, seen, self.returns_masks and self.streams_masks)
        if isinstance(answer, dict):
            return {"prompt_token_ids": tokens, "prompt_logprobs": answer["choices"][0]["prompt_logprobs"]}

        def chunks():
            for number, chunk in enumerate(answer):
                for choice in (choice for choice in chunk["choices"] if choice["logprobs"]):
                    choice["logprobs"] = {"content": [{"logprob": x} for x in choice["logprobs"]["token_logprobs"]]}
                yield chunk if number else chunk | {"prompt_token_ids": tokens}

        return chunks()

    def _complete(self, body, seen=None, with_masks=False):
        self.requests.append(body)
        tokens = body["prompt"]
        if body.get("model") not in (None, self.name, *self.adapters):
            raise Refusal(404, f"The model `{body['model']}` does not exist.")
        if len(tokens) + body["max_tokens"] > self.max_length:
            raise Refusal(400, f"This model's maximum context length is {self.max_length} tokens.")
        if not 0 <= body["temperature"] <= 2:
            raise Refusal(400, f"a temperature of {body['temperature']} is not from 0 to 2")
        if self.returns_masks and not (body["temperature"] and body["top_k"] > 0):
            raise Refusal(400, "sampling masks need a temperature and a top_k above 0")
        if body["temperature"]:
            body = body | {"temperature": max(body["temperature"], 0.01)}  # which vLLM tells only its own log
        if self._paused and not self._is_kept:
            raise Refusal(503, "Generation is paused.")
        if body.get("stream"):
            return ({"choices": [choice]} for choice in self._stream(body, self._epoch, seen, with_masks))
        with self._lock:
            rows = logprobs_of(self.model, tokens, seen=seen)
        places = [{token: {"logprob": float(row[token])}} for token, row in zip(tokens[1:], rows, strict=False)]
        return {"choices": [{"prompt_logprobs": [None, *places]}]}

    def _stream(self, body, epoch, seen, with_masks):
        tokens, draws = list(body["prompt"]), torch.Generator().manual_seed(body["seed"] or len(self.requests))
        adapted, labels = self.adapters.get(body.get("model")), []
        for _ in range(body["max_tokens"]):
            self.happen("token")
            with self._lock:
                self._resumed.wait_for(lambda: not self._paused or epoch != self._epoch, 60)
                labels.append(self.label)
                raw = logprobs_of(adapted or self.model, tokens, seen=seen)[-1] if epoch == self._epoch else None
            if raw is None:
                yield {"token_ids": [], "logprobs": None, "finish_reason": "abort"}
                return
            scores = raw / (body["temperature"] or 1)
            if body["top_k"] and body["temperature"]:
                scores = scores.masked_fill(scores < scores.topk(body["top_k"]).values[-1], -torch.inf)
            if body["top_p"] < 1 and body["temperature"]:
                scores = transformers.TopPLogitsWarper(body["top_p"])(None, scores[None])[0]
            token = int(scores.softmax(-1).multinomial(1, generator=draws) if body["temperature"] else raw.argmax())
            reported = raw if self.logprobs_mode == "raw_logprobs" else scores.log_softmax(-1)
            tokens.append(token)
            choice = {"text": self.text, "token_ids": [token], "logprobs": {"token_logprobs": [float(reported[token])]}}
            if len(labels) == body["max_tokens"] or token in body["stop_token_ids"]:
                choice["weight_versions"] = [
                    {"version": label, "start": labels.index(label), "end": labels.index(label) + labels.count(label)}
                    for label in dict.fromkeys(labels)
                ]
            yield choice | ({"sampling_mask": [scores.isfinite().nonzero()[:, 0].tolist()]} if with_masks else {})
            if token in body["stop_token_ids"]:
                return


class _Http(ThreadingHTTPServer):
    request_queue_size = 256


class _Handler(BaseHTTPRequestHandler):
    disable_nagle_algorithm = True

    def do_POST(self):
        stand_in, (route, _, query) = self.server.stand_in, self.path.partition("?")
        stand_in._connections.add(self.connection)
        with contextlib.suppress(OSError, HangUp):
            body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "null")
            try:
                stand_in.happen(route)
                if self.server is not stand_in._http:
                    raise HangUp
                status, answer = 200, stand_in.answer(route, body, self.headers["X-data-parallel-rank"], query)
            except Refusal as refusal:
                status, answer = refusal.args[0], {"error": {"message": refusal.args[1]}}
            except RawReply as raw:
                status, answer = raw.args[0], raw
            self.send_response(status)
            if isinstance(answer, RawReply):
                self.end_headers()
                for piece in answer.args[1]:
                    self.wfile.write(piece)
            elif isinstance(answer, dict):
                self.send_header("Content-Length", len(text := json.dumps(answer).encode()))
                self.end_headers()
                self.wfile.write(text)
            else:
                self.end_headers()
                for chunk in answer:
                    self.wfile.write(f"data: {json.dumps(chunk, ensure_ascii=False)}\n\n".encode())
                self.wfile.write(b"data: [DONE]\n\n")
        stand_in._connections.discard(self.connection)

    do_GET = do_POST

    def log_message(self, *args):
        pass


if __name__ == "__main__":  # MODEL --host 127.0.0.1 --port PORT
    assert sys.argv[2:5] == ["--host", "127.0.0.1", "--port"]
    StandIn(sys.argv[1], port=int(sys.argv[5]))
    threading.Event().wait()

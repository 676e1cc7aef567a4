"""A model behind an HTTP server from the standard library, and a client that uses it.

    POST /rows    {"id": 17, "x": {"price": 2.5}}  ->  {"y_pred": "buys", "probabilities": {...}}
    POST /labels  {"id": 17, "y": "buys"}          ->  {"learned": true}

It listens on 127.0.0.1 and has no authentication. To persist the model, call `model.save` periodically and at exit.
"""

import json
import random
import threading
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from ocl_recur import PoolClassifier

MAX_BODY_BYTES = 1_000_000
ROW_COUNT, LABEL_DELAY = 400, 20

model = PoolClassifier(on_event=print)  # the model is thread-safe


def predict_row(body):
    probabilities = model.predict_proba_one(body["x"])
    model.learn_one(body["x"], None, id=body["id"])  # the row stays pending until its label arrives
    return {"y_pred": max(probabilities, key=probabilities.get, default=None), "probabilities": probabilities}


def learn_label(body):
    return {"learned": model.label(body["id"], body["y"])}


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        try:
            if not 0 < (size := int(self.headers["Content-Length"])) <= MAX_BODY_BYTES:
                raise ValueError(f"Content-Length must be between 1 and {MAX_BODY_BYTES}; got {size}")
            body = json.loads(self.rfile.read(size))
            status, payload = 200, {"/rows": predict_row, "/labels": learn_label}[self.path](body)
        except (KeyError, TypeError, ValueError) as error:  # a rejected call leaves the model unchanged
            status, payload = 400, {"error": repr(error)}
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(payload).encode())

    def log_message(self, *_):
        pass


def post_json(path, **body):
    connection = HTTPConnection(*server.server_address)
    connection.request("POST", path, json.dumps(body))
    with connection.getresponse() as response:
        return json.load(response)


with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
    threading.Thread(target=server.serve_forever, daemon=True).start()
    prices = random.Random(0).choices(range(100), k=ROW_COUNT)
    labels, correct_count = ["buys" if price < 50 else "leaves" for price in prices], 0
    for row_id, price in enumerate(prices):
        correct_count += post_json("/rows", id=row_id, x={"price": price})["y_pred"] == labels[row_id]
        if row_id >= LABEL_DELAY:
            post_json("/labels", id=row_id - LABEL_DELAY, y=labels[row_id - LABEL_DELAY])
    server.shutdown()
print(f"Accuracy {correct_count / ROW_COUNT:.2f}, with {model.pending} pending rows")

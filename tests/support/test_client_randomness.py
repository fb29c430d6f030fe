"""A client that tries a request again leaves the run's random numbers alone."""

import http.server
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import botocore.session
import pytest
from botocore.config import Config
from botocore.exceptions import ClientError

from torchsteps.support.client_randomness import own_random_numbers


class Busy(http.server.BaseHTTPRequestHandler):
    def do_HEAD(self):
        self.send_error(503)

    def log_message(self, *_):
        pass


@pytest.fixture
def busy_server():
    with http.server.HTTPServer(("127.0.0.1", 0), Busy) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("mode", ["standard", "legacy"])
def test_an_s3_client_that_the_script_has_made_before(busy_server, mode):
    def request():
        with own_random_numbers(), pytest.raises(ClientError) as caught:
            client.head_bucket(Bucket="runs")
        return caught.value.response["ResponseMetadata"]["RetryAttempts"]

    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy", "region_name": "us-east-1"}
    config = Config(retries={"mode": mode, "total_max_attempts": 2}, proxies={})
    client = botocore.session.Session().create_client("s3", endpoint_url=busy_server, config=config, **keys)
    before = random.getstate()
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(request).result() == 1
    assert random.getstate() == before


def test_a_function_that_the_script_has_put_into_random_stays(monkeypatch):
    def request():
        with own_random_numbers():
            pass

    monkeypatch.setattr(random, "random", lambda: 0.25)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(request).result()
    assert random.random() == 0.25

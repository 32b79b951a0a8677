"""Downloads, from a server of the test's own."""

import io
import threading
import zipfile
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from gtrain import InputError, load_graph
from gtrain.files import cache_home
from tests.graphs import plain_arrays
from tests.readers.helpers import told


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        self.send_response(self.server.status)
        self.send_header("Content-Length", str(len(self.server.body) + self.server.missing))
        self.end_headers()
        self.wfile.write(self.server.body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch, tmp_path):
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        np.savez(sample := io.BytesIO(), **plain_arrays())
        with zipfile.ZipFile(archive := io.BytesIO(), "w") as members:
            members.writestr("arxiv/graph.npz", sample.getvalue())
        server.asked, server.status, server.body, server.missing = [], 200, archive.getvalue(), 0
        monkeypatch.setenv("GTRAIN_MIRROR", f"http://127.0.0.1:{server.server_port}/")
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.chdir(tmp_path)
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_a_name_is_downloaded_once(server):
    assert (
        told(load_graph("ogbn-arxiv")) == told(load_graph("OGBN-arxiv")) == told(load_graph(plain_arrays()))
    )
    assert server.asked == ["/arxiv.zip"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [({"status": 404}, "Not Found"), ({"missing": 9}, "ended after"), ({"body": b"?"}, "zip")],
)
def test_a_failed_download_leaves_nothing(fault, message, server):
    vars(server).update(fault)
    with pytest.raises(InputError, match=message):
        load_graph("ogbn-arxiv")
    assert not list((cache_home() / "datasets").iterdir())


def test_offline(server):
    server.shutdown()
    server.server_close()
    with pytest.raises(InputError, match=r"cora could not be downloaded from http://127.*offline"):
        load_graph("cora")


def test_a_folder_wins_over_a_name_and_a_typo_is_answered(server, tmp_path):
    (tmp_path / "cora").mkdir()
    np.savez(tmp_path / "cora/graph.npz", **plain_arrays())
    assert load_graph("cora").num_nodes == 60
    with pytest.raises(InputError, match="Did you mean the dataset 'ogbn-arxiv'"):
        load_graph("ogb-arxiv")
    assert not server.asked

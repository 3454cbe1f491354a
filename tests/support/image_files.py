"""Image files, and the ways to name them."""

import base64
import io
import struct
import threading
import zlib
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


def saved(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def in_base64(content):
    return base64.b64encode(content).decode()


def data_url(image):
    return "data:image/png;base64," + in_base64(saved(image))


def png_chunk(name, content):
    body = name + content
    return struct.pack(">I", len(content)) + body + struct.pack(">I", zlib.crc32(body))


def png_file(width, height, depth, colour_type, scanlines, interlaced=False, extra=b""):
    """For what Pillow cannot write. `scanlines` include their filter bytes."""
    header = struct.pack(">IIBBBBB", width, height, depth, colour_type, 0, 0, interlaced)
    chunks = [png_chunk(b"IHDR", header), extra, png_chunk(b"IDAT", zlib.compress(scanlines))]
    return b"".join([b"\x89PNG\r\n\x1a\n", *chunks, png_chunk(b"IEND", b"")])


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        content = self.server.files.get(self.path)
        self.send_response({bytes: 200, str: 302, type(None): 404}.get(type(content), 200))
        if isinstance(content, str):
            self.send_header("Location", content)
        self.end_headers()
        if isinstance(content, bytes):
            self.wfile.write(content)
        elif callable(content):
            self.send_pieces(content())

    def send_pieces(self, pieces):
        try:
            for piece in pieces:
                self.wfile.write(piece)
        except ConnectionError:
            pass

    def log_message(self, *args):
        pass


@contextmanager
def serving(files):
    """Yields the address of a server on loopback.

    `files` maps a path to bytes, to the address of a redirect, or to a generator of the body.
    """
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files = files
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()

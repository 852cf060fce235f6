"""A relay to the database that forgets connections, as a firewall does: it then neither answers nor closes them."""

import contextlib
import select
import socket
import socketserver
import threading


class Firewall(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), None)
        self.port, self._target_port = self.server_address[1], target_port
        self._open, self._forgotten = set(), set()
        self._closed = threading.Event()
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self._closed.set()
        self.shutdown()
        self.server_close()

    def forget_open_connections(self):
        self._forgotten |= self._open

    def finish_request(self, client, address):
        self._open.add(client)
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", self._target_port)) as server:
            while not self._closed.is_set():
                for source in select.select([client, server], [], [], 0.1)[0]:
                    if not (data := source.recv(1 << 16)):
                        return
                    if client not in self._forgotten:
                        (server if source is client else client).sendall(data)

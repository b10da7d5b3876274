"""The ways in which rank 0 lets the others know where it listens, and the job's secret."""

from __future__ import annotations

import contextlib
import errno
import ipaddress
import json
import os
import socket
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from ssp_coll._bootstrap import network
from ssp_coll._bootstrap.launcher_log import LauncherLog
from ssp_coll._bootstrap.messages import describe_error, rebuild_error
from ssp_coll._common.files import replacing
from ssp_coll._common.wording import list_ranks
from ssp_coll._errors import CollectiveTimeout, PeerLostError, SspError, UsageError

_CONTACT_VERSION = 1
_MIN_SECRET_LENGTH = 16
BY_ADDRESS = "export SSP_RENDEZVOUS=HOST:PORT (rank 0's host) and SSP_SECRET to every rank"


class Contact(NamedTuple):
    """How to call a rank."""

    addresses: list[str]
    port: int
    secret: str

    def encode(self) -> str:
        return json.dumps({"format_version": _CONTACT_VERSION, **self._asdict()})

    @classmethod
    def decode(cls, text: str | bytes) -> Contact:
        fields = json.loads(text)
        return cls(fields["addresses"], fields["port"], fields["secret"])


def never_joined(ranks: list[int], timeout: float, detail: str = "", fix: str = "") -> SspError:
    message = f"{list_ranks(ranks).capitalize()} did not reach init() within {timeout:g} s"
    message += f" ({detail})" if detail else ""
    return CollectiveTimeout(message, code="E211", ranks=ranks, fix=fix)


class Rendezvous:
    """Used as it is for a job of one rank, which meets nobody."""

    secret_is_users = False
    """A refused secret is then a mistake to report, not an address that leads elsewhere."""
    reaches_latecomers = False
    """Whether `report` tells ranks that are not connected."""

    def __init__(self, rank: int = 0, size: int = 1, *, one_host: bool = True) -> None:
        self.rank, self.size, self.one_host = rank, size, one_host

    def prepare(self, timeout: float) -> None:
        """What every rank does before rank 0 listens."""

    def open(self, ifname: str | None) -> tuple[socket.socket, Contact]:
        """Rank 0's listener and contact."""
        listener, addresses = network.open_listener(one_host=self.one_host, ifname=ifname)
        return listener, Contact(addresses, listener.getsockname()[1], os.urandom(32).hex())

    def publish(self, contact: Contact) -> None:
        raise NotImplementedError

    def look_up(self) -> Contact | None:
        """Rank 0's contact, if it is there yet."""
        raise NotImplementedError

    def no_contact(self, timeout: float) -> SspError:
        return never_joined([0], timeout)

    def check(self) -> None:
        """Raises if the launcher knows that the job cannot form."""

    def report(self, error: SspError) -> None:
        """Leaves word of a failure."""

    def close(self) -> None:
        """Removes what `publish` left."""


class AddressRendezvous(Rendezvous):
    """The user gave every rank the address and the secret."""

    secret_is_users = True

    def __init__(self, rank: int, size: int, address: str, secret: str) -> None:
        super().__init__(rank, size)
        host, _, port = address.rpartition(":")
        self._host = host.removeprefix("[").removesuffix("]")
        bare_ipv6 = ":" in host and host == self._host
        if not self._host or bare_ipv6 or not port.isdecimal() or not 0 < int(port) < 65536:
            raise UsageError(
                f"SSP_RENDEZVOUS={address!r} is not an address",
                code="E107",
                fix="Give rank 0's host and a free port, as HOST:PORT or [IPV6]:PORT.",
            )
        if len(secret) < _MIN_SECRET_LENGTH:
            raise UsageError(
                f"SSP_RENDEZVOUS needs an SSP_SECRET of at least {_MIN_SECRET_LENGTH} characters",
                code="E107",
                fix="Give every rank the same one, such as the output of `openssl rand -hex 32`.",
            )
        self._port, self._secret = int(port), secret
        self._unresolved = ""

    def __str__(self) -> str:
        return f"SSP_RENDEZVOUS, at {self._host} port {self._port}"

    def open(self, ifname: str | None) -> tuple[socket.socket, Contact]:
        try:
            listener = self._listen()
        except OSError as error:
            raise UsageError(
                f"Rank 0 cannot listen on port {self._port}: {os.strerror(error.errno or 0)}",
                code="E107",
                fix="Give each job a free port of its own in SSP_RENDEZVOUS.",
            ) from None
        return listener, Contact([self._host], self._port, self._secret)

    def publish(self, contact: Contact) -> None:
        pass

    def look_up(self) -> Contact | None:
        try:
            found = socket.getaddrinfo(self._host, self._port, type=socket.SOCK_STREAM)
        except (OSError, UnicodeError) as error:  # A container's name may appear only later.
            self._unresolved = f"{self._host!r} does not resolve: {error}"
            return None
        return Contact([str(entry[4][0]) for entry in found], self._port, self._secret)

    def no_contact(self, timeout: float) -> SspError:
        return never_joined([0], timeout, self._unresolved, "Check the host in SSP_RENDEZVOUS.")

    def _listen(self) -> socket.socket:
        host = "127.0.0.1" if self._host == "localhost" else self._host
        try:
            ipaddress.ip_address(host)
            return network.listen(host, self._port)
        except ValueError:
            pass  # On the host itself, its name often resolves to loopback.
        except OSError as error:
            if error.errno != errno.EADDRNOTAVAIL:  # Behind NAT the address is not our own.
                raise
        return network.listen(None, self._port)


class LauncherLogRendezvous(Rendezvous):
    """Local ranks of `ssp-run`, which posts every exit on the log."""

    reaches_latecomers = True

    def __init__(self, rank: int, size: int, log: LauncherLog, generation: int) -> None:
        super().__init__(rank, size)
        self._log, self._generation = log, generation

    def __str__(self) -> str:
        return "the file in memory that ssp-run made"

    def publish(self, contact: Contact) -> None:
        self._log.post(generation=self._generation, contact=contact.encode())

    def look_up(self) -> Contact | None:
        return next(
            (Contact.decode(note["contact"]) for note in self._notes() if "contact" in note), None
        )

    def check(self) -> None:
        for note in self._notes():
            if "error" in note:
                raise rebuild_error(note["error"])
            if "ended" in note:
                raise PeerLostError(
                    f"Rank {note['rank']} {note['ended']} before init() was complete",
                    ranks=[note["rank"]],
                    fix="Every rank must call init(); see that rank's output for why it did not.",
                )

    def report(self, error: SspError) -> None:
        self._log.post(generation=self._generation, error=describe_error(error))

    def _notes(self) -> Iterator[dict[str, Any]]:
        for note in self._log.read():
            if note.get("generation", self._generation) == self._generation:
                yield note


class FileRendezvous(Rendezvous):
    """A file that only this user can read: a temporary one on one host, else in the home."""

    def __init__(self, rank: int, size: int, key: str, *, one_host: bool) -> None:
        super().__init__(rank, size, one_host=one_host)
        if one_host:
            directory = Path(tempfile.gettempdir(), f"ssp-coll-{os.geteuid()}")
        else:
            directory = Path.home() / ".cache" / "ssp-coll"
        self._path = directory / f"{key}.json"

    def __str__(self) -> str:
        return f"the file {self._path}"

    def prepare(self, timeout: float) -> None:
        directory = self._path.parent
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            status = directory.lstat()
        except OSError as error:
            raise self._unusable(error.strerror) from None
        if status.st_uid != os.geteuid() or status.st_mode & 0o022:
            raise self._unusable("another user can write to it")

    def publish(self, contact: Contact) -> None:
        try:
            with replacing(self._path, durable=False, private=True) as file:
                file.write(contact.encode().encode())
        except OSError as error:
            raise self._unusable(error.strerror) from None

    def look_up(self) -> Contact | None:
        # Listing the directory makes NFS forget that the file was missing.
        with contextlib.suppress(OSError):
            if self._path in self._path.parent.iterdir():
                return Contact.decode(self._path.read_text())
        return None

    def no_contact(self, timeout: float) -> SspError:
        fix = "" if self.one_host else f"If the hosts do not share that directory, {BY_ADDRESS}."
        return never_joined([0], timeout, f"{self._path} did not appear", fix)

    def close(self) -> None:
        if self.rank == 0:
            with contextlib.suppress(OSError):
                self._path.unlink()

    def _unusable(self, why: str | None) -> SspError:
        return UsageError(
            f"The ranks cannot meet in {self._path.parent}: {why}",
            code="E107",
            fix=f"Make it a private directory of yours, or {BY_ADDRESS}.",
        )


class TorchStoreRendezvous(Rendezvous):
    """The key-value store that torchrun's agent already serves on MASTER_PORT.

    It outlives a restart, and holds the last attempt's contact until rank 0 replaces that.
    """

    def __init__(self, rank: int, size: int, key: str, host: str, port: int, secret: str) -> None:
        super().__init__(rank, size, one_host=False)
        self._key, self._host, self._port = f"ssp-coll/{key}", host, port
        self._private_secret = secret  # Anyone who reaches the store can read the contact.
        self._store: Any = None

    def __str__(self) -> str:
        return f"torchrun's store at {self._host}:{self._port}"

    def prepare(self, timeout: float) -> None:
        from datetime import timedelta

        from torch.distributed import TCPStore

        with self._reaching_store():
            self._store = TCPStore(self._host, self._port, timeout=timedelta(seconds=timeout))

    def open(self, ifname: str | None) -> tuple[socket.socket, Contact]:
        # Agents can share a host, and must if they have met with nothing but loopback.
        self.one_host = ifname == "lo" or all(each.loopback for each in network.local_addresses())
        listener, contact = super().open(ifname)
        return listener, contact._replace(secret=contact.secret + self._private_secret)

    def publish(self, contact: Contact) -> None:
        public = contact._replace(secret=contact.secret.removesuffix(self._private_secret))
        with self._reaching_store():
            self._store.set(self._key, public.encode())

    def look_up(self) -> Contact | None:
        with self._reaching_store():
            if not self._store.check([self._key]):
                return None
            contact = Contact.decode(self._store.get(self._key))
        return contact._replace(secret=contact.secret + self._private_secret)

    @contextlib.contextmanager
    def _reaching_store(self) -> Iterator[None]:
        try:
            yield
        except RuntimeError as error:
            raise PeerLostError(
                f"{self} cannot be reached: " + str(error).partition("\n")[0],
                ranks=[0],
            ) from None

"""How a process finds a job with `min_size`, as one of its first ranks or as a replacement."""

from __future__ import annotations

import hmac
import os
import secrets
import socket
import tempfile
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ssp_coll import _bootstrap
from ssp_coll._bootstrap import job_folder, launcher_log, network, origin
from ssp_coll._bootstrap.build import wire_version
from ssp_coll._bootstrap.job_folder import JobFolder
from ssp_coll._common.settings import Settings
from ssp_coll._elastic.job import LastingJob
from ssp_coll._elastic.links import Links
from ssp_coll._elastic.member_list import Holder, MemberList, RankContact
from ssp_coll._elastic.membership import Membership, read_holders
from ssp_coll._errors import PeerLostError, UsageError


def join(min_size: int, settings: Settings, transport: str, timeout: float) -> LastingJob:
    launcher = origin.find(os.environ)
    launcher.refuse_a_ranks_worker()
    if launcher.ends_survivors():
        raise UsageError(
            f"min_size cannot work under {launcher.name}, which ends every rank when one is lost",
            code="E107",
            fix="Start the job with `ssp-run --min-size`, or with `srun --kill-on-bad-exit=0`.",
        )
    rank, size = launcher.place()
    if min_size > size:
        raise UsageError(f"min_size is {min_size}, but the job has only {size} ranks")
    launcher.claim()
    network.allow_descriptors(size)
    joiner = _Joiner(rank, size, min_size, settings, transport, timeout)
    if folder := _launchers_folder(min_size):
        return joiner.meet_in(folder, launcher.is_on_one_host())
    return joiner.meet_as_usual()


def _launchers_folder(min_size: int) -> JobFolder | None:
    path = os.environ.get(job_folder.VARIABLE)
    if not (handle := os.environ.get(launcher_log.VARIABLE)):
        return JobFolder(path) if path else None
    key = _digest(handle, network.host_identity())
    folder = JobFolder(path or Path(tempfile.gettempdir(), f"ssp-coll-{os.geteuid()}-{key}"))
    try:
        log = launcher_log.LauncherLog.inherit(handle)
    except UsageError:
        if not path:
            raise
    else:  # If this ssp-run had no --min-size, the note keeps it from ending the survivors.
        log.post(job_dir=str(folder.path), min_size=min_size, temporary=not path)
    return folder


@dataclass
class _Joiner:
    rank: int
    size: int
    min_size: int
    settings: Settings
    transport: str
    timeout: float

    def meet_in(self, folder: JobFolder, one_host: bool) -> LastingJob:
        """No rank depends on another to find the rest, so any of them may be lost meanwhile."""
        folder.prepare()
        secret = os.environ.get("SSP_SECRET") or folder.secret()
        member_list = MemberList(self.size)
        read_holders(folder, set(range(self.size)), member_list)
        contacts = [holder.contact for holder in member_list.holders if holder.contact]
        listener, contact = self._listen(one_host or any(c.is_on_loopback() for c in contacts))
        first = folder.claim(self.rank, {"holder": Holder(contact=contact)})
        if not first and (folder.state() or {}).get("status", "running") != "running":
            listener.close()
            raise PeerLostError(f"The job that met in {folder.path} is over", code="E203")
        return self._start(listener, contact, secret, member_list, folder, replaces=not first)

    def meet_as_usual(self) -> LastingJob:
        """Ranks that were given an address and a secret leave their contacts for a replacement."""
        address, secret = (os.environ.get(each, "") for each in ("SSP_RENDEZVOUS", "SSP_SECRET"))
        folder = None
        if address and secret:
            folder = JobFolder(Path.home() / ".cache" / "ssp-coll" / _digest(secret, address))
            if folder.state() and (job := self._try_to_replace(folder)):
                return job
        usual = _bootstrap.join(None, timeout=self.timeout, settings=self.settings)
        try:
            if folder and self.rank == 0:
                with suppress(UsageError):
                    folder.clear()
            listener, contact = self._listen(usual.local_size == usual.size)
            offers = usual.allgather([contact, secrets.token_hex(32)])
        finally:
            usual.close()
        member_list = MemberList(self.size)
        for rank, (theirs, _) in enumerate(offers):
            member_list.merge(rank, Holder(contact=RankContact(*theirs)))
        if folder:
            with suppress(UsageError):  # Only a replacement needs it.
                folder.prepare()
                folder.publish(self.rank, {"holder": Holder(contact=contact)})
        job = self._start(
            listener, contact, secret if folder else offers[0][1], member_list, folder
        )
        job.litter = folder
        return job

    def _try_to_replace(self, folder: JobFolder) -> LastingJob | None:
        """None if the folder is that of an earlier job."""
        member_list = MemberList(self.size)
        read_holders(folder, set(range(self.size)), member_list)
        contacts = [holder.contact for holder in member_list.holders if holder.contact]
        listener, contact = self._listen(all(each.is_on_loopback() for each in contacts))
        secret = os.environ["SSP_SECRET"]
        try:
            job = self._start(listener, contact, secret, member_list, folder, replaces=True)
        except PeerLostError as error:
            if error.code != "E203" or self._membership.was_answered:
                raise
            return None
        job.litter = folder
        return job

    def _listen(self, one_host: bool) -> tuple[socket.socket, RankContact]:
        ifname = self.settings.socket_ifname
        one_host |= ifname == "lo" or all(each.loopback for each in network.local_addresses())
        listener, addresses = network.open_listener(one_host=one_host, ifname=ifname)
        port = listener.getsockname()[1]
        host, name = network.host_identity(), socket.gethostname()
        return listener, RankContact(addresses, port, host, name, os.getpid())

    def _start(
        self,
        listener: socket.socket,
        contact: RankContact,
        secret: str,
        member_list: MemberList,
        folder: JobFolder | None,
        *,
        replaces: bool = False,
    ) -> LastingJob:
        me = self.rank, secrets.token_hex(8) if replaces else ""
        if not replaces:
            member_list.merge(self.rank, Holder(contact=contact))
        terms = {
            "version": wire_version(),
            "size": self.size,
            "min_size": self.min_size,
            "transport": self.transport,
        }
        key = hmac.digest(os.fsencode(secret), b"membership", "sha256")
        links = Links(listener, key, me, contact, terms)
        self._membership = Membership(links, member_list, me, terms, folder, self.timeout)
        job = LastingJob(self._membership, key, self.settings, self.transport)
        job.start()
        return job


def _digest(key: str, text: str) -> str:
    return hmac.digest(os.fsencode(key), os.fsencode(text), "sha256").hex()[:32]

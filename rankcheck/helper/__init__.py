"""The small backend that carries fingerprints: all-gather, messages and liveness. It needs no Gloo."""

from rankcheck.helper.addresses import LOOPBACK, choose_address, listen, network_identity
from rankcheck.helper.allgather import MAX_ROUNDS, AllGather, Fold, Route
from rankcheck.helper.rendezvous import WORLD, Decision, Rendezvous
from rankcheck.helper.survey import Results, Surveys, patience
from rankcheck.helper.tcp import TcpTransport, greeting
from rankcheck.helper.transport import (
    ANSWER,
    ASK,
    DOWN,
    FAREWELL,
    GO,
    GUEST,
    NUDGE,
    OFF,
    SHARE,
    STATUS,
    TELL,
    TRANSFER,
    UP,
    WITNESS,
    Message,
    Transport,
)
from rankcheck.helper.tree import WIDTH, family

__all__ = [
    "ANSWER",
    "ASK",
    "DOWN",
    "FAREWELL",
    "GO",
    "GUEST",
    "LOOPBACK",
    "MAX_ROUNDS",
    "NUDGE",
    "OFF",
    "SHARE",
    "STATUS",
    "TELL",
    "TRANSFER",
    "UP",
    "WIDTH",
    "WITNESS",
    "WORLD",
    "AllGather",
    "Decision",
    "Fold",
    "Message",
    "Rendezvous",
    "Results",
    "Route",
    "Surveys",
    "TcpTransport",
    "Transport",
    "choose_address",
    "family",
    "greeting",
    "listen",
    "network_identity",
    "patience",
]

"""One worker that only talks to the others. Once its input ends, it prints a round's processor time."""

import os
import sys
import time

from instep.cluster import links
from instep.cluster.membership import Membership
from instep.cluster.process_group import ConnectedGroup
from instep.cluster.resolvers import TFConfigClusterResolver

ROUNDS = 300
members = Membership.resolve(TFConfigClusterResolver())
workers = ConnectedGroup(members.names, members.rank, links.connect(members, 300)[1])
print("ready", flush=True)
sys.stdin.read()
workers.gather("the start")
started = time.process_time()
for step in range(ROUNDS):
    workers.gather("a step", step)
print((time.process_time() - started) / ROUNDS, flush=True)
workers.gather("the end")
os._exit(0)

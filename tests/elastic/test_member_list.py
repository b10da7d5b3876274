"""Ranks hear of losses and admissions in any order, and must still name one leader."""

import random

from ssp_coll._elastic.member_list import MemberList, RankContact, Standing

SIZE = 5
CONTACT = RankContact(["127.0.0.1"], 1, "host", "name", 1)


def test_news_in_any_order_gives_the_same_members():
    for seed in range(200):
        chance, truth, news = random.Random(seed), MemberList(SIZE), []
        for step in range(20):
            rank = chance.randrange(1, SIZE)
            holder = truth.holders[rank]
            if holder.standing != Standing.ALIVE and chance.random() < 0.5:
                truth.admit((rank, f"process {step}"), CONTACT)
            else:
                standing = chance.choice([Standing.OUT, Standing.DEAD, Standing.LEFT])
                truth.strike((rank, holder.token), standing, "a reason")
            news.append((rank, truth.holders[rank]))
        heard = MemberList(SIZE)
        for rank, holder in chance.sample(news * 2, 2 * len(news)):
            heard.merge(rank, holder)
        assert heard.holders == truth.holders, seed

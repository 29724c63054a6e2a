"""Prompts for timing generation. The texts are model-written. Drafting was tuned on `extract` and on no other."""

_CODE = """def load_orders(path, minimum=0):
    orders = []
    with open(path) as handle:
        for line in handle:
            name, quantity, price = line.strip().split(",")
            total = int(quantity) * float(price)
            if total >= minimum:
                orders.append({"name": name, "quantity": int(quantity), "total": total})
    orders.sort(key=lambda order: order["total"], reverse=True)
    return orders


def summarize(orders):
    revenue = sum(order["total"] for order in orders)
    units = sum(order["quantity"] for order in orders)
    return {"revenue": revenue, "units": units, "largest": orders[0]["name"] if orders else None}"""

_LETTER = (
    "The harbour authority have decided to close the north pier for repairs during March. Boats that normally moor "
    "there will be moved to the eastern basin, were temporary berths has been prepared. Owners should remove any "
    "loose equipment before the first of the month, and leave a telephone number with the harbour office. The fuel "
    "station will stay open as usual, but it's opening hours may change when the crane is working. We expects the "
    "work to take four weeks, and we will write to every owner again once the pier is ready to be used."
)

_MINUTES = """Minutes of the library committee.
The meeting opened at seven with nine members present.
Action: Priya Raman will order forty new chairs for the reading room before the end of April.
The treasurer reported that the book sale raised more than last year.
Action: Tom Becker will ask three builders for a price to repair the roof above the children's section.
Several members praised the new opening hours.
Action: Lucia Ferraro will write to the primary school about a weekly story hour on Friday mornings.
There was a long discussion about late fees, with no decision.
Action: Samuel Okafor will count the overdue books and bring the figures to the next meeting.
Action: Hannah Lindqvist will update the website with the summer programme and the holiday closing dates.
The meeting closed at half past eight."""

_NOTICE = """Thank you for booking a cabin at Birch Hollow. Check-in starts at three in the afternoon, and the key is in
the box beside the porch. The lake is a ten-minute walk away. "Please do not light the stove before opening the flue,
and never leave it burning overnight," asks the owner. Linen is provided, but towels are not. "Rubbish must go in the
locked bins by the gate, because the bears have learnt to open the others," she adds. The nearest shop closes at six.
The warden says: "If the power fails, the fuse box is behind the mirror in the hall, and the candles are in the drawer."
""".replace("\n", " ").strip()

GROUNDED = {
    "edit code": f"```python\n{_CODE}\n```\nRename the parameter `minimum` to `threshold`. Reply with the whole code.",
    "rewrite": f"Correct the grammar of this text and change nothing else:\n\n{_LETTER}",
    "extract": f"{_MINUTES}\n\nCopy out every line that starts with 'Action:', word for word.",
    "quote": f"{_NOTICE}\n\nList the three quotations in this text, exactly as they are written.",
}

OPEN_ENDED = {
    "story": "Write a short story about a lighthouse keeper who finds a map.",
    "explain": "Explain why the seasons change, for a curious teenager.",
}

# No draft head was trained on these, and nothing was chosen by them.
UNTUNED = (
    *OPEN_ENDED.values(),
    "How do vaccines teach the body to fight a disease?",
    "I've been offered a job abroad, but my partner wants to stay. How do we decide?",
    "Write a toast for my sister's fortieth birthday.",
    "What led to the fall of the Roman Empire?",
    "Why is my sourdough so dense?",
    "Write a bash script that renames all the photos in a folder by date.",
    "What should I look for when adopting a rabbit?",
    "Is it ever right to break a promise?",
    "Invent a board game for four players and describe its rules.",
    "How does a refrigerator keep food cold?",
    "Write a complaint to an airline that lost my suitcase.",
    "What is inflation, and who suffers most from it?",
    "Describe a day in the life of a beekeeper.",
    "Can you suggest some stretches for people who sit all day?",
    "What's the difference between a crocodile and an alligator?",
    "Write a limerick about a forgetful robot, then explain the joke.",
    "How would you teach fractions to a nine-year-old?",
    "Why do some languages die out?",
    "I found a wasps' nest in my shed. What are my options?",
    "Review an imaginary restaurant that serves only breakfast.",
    "What happens to a star when it runs out of fuel?",
    "How can a small museum attract younger visitors?",
)

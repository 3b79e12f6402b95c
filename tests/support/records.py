"""Synthetic records that both the readers of questions and of predictions are tested on."""

GOLD = [
    {"question_id": 1, "question": "Colour of the kite?", "answer": "red"},
    {"question_id": 2, "question": "How many oars?", "answer": "2"},
]
BIRDS = [["heron", "crow", "wren"], ["crow", "wren", "heron"], ["wren", "heron", "crow"]]  # heron is right

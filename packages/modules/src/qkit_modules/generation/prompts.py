"""What qkit asks a chat model: one set of prompts to calibrate on, and another to judge on. They are model-written."""

import random
from collections.abc import Iterator

_TOPICS = (
    "volcanoes", "the Roman Republic", "inflation", "sourdough bread", "black holes", "learning a language", "jazz",
    "electric cars", "sleep", "the immune system", "chess", "coral reefs", "remote work", "the printing press",
    "machine learning", "gardening", "democracy", "running a marathon", "Japanese cuisine", "the Cold War", "privacy",
    "climate change", "photography", "saving for retirement", "honeybees", "Shakespeare", "public transport", "DNA",
    "video games", "meditation", "the Silk Road", "renewable energy", "raising children", "prime numbers", "football",
    "job interviews", "ancient Egypt", "social media", "vaccines", "architecture", "coffee", "contract law", "dogs",
    "the Moon landings", "friendship", "small businesses", "rainforests", "film making", "ethics", "earthquakes",
)  # fmt: skip
_PROGRAMS = (
    "merges two sorted lists", "counts the words in a file", "checks whether a number is prime", "parses a date",
    "finds the shortest path in a graph", "removes duplicates from an array", "downloads a page and retries on errors",
    "multiplies two matrices", "validates an email address", "keeps a cache of recent results", "sorts records by age",
)  # fmt: skip
_LANGUAGES = "Python", "Python", "JavaScript", "C++", "Java", "Rust", "Go", "Bash"
_TONGUES = "French", "German", "Spanish", "Chinese", "Portuguese", "Japanese", "Russian"
_FORMS = (
    "Explain {topic} to a ten-year-old.",
    "What should a beginner know about {topic}?",
    "Write a function in {language} that {program}.",
    "Write a short story that involves {topic} and {other}.",
    "A shop sells {a} pens a day at {b} cents each. How much does it earn in {c} days? Show your steps.",
    "List five surprising facts about {topic}.",
    "I keep reading about {topic} and I don't get why people care. Can you help?",
    "Translate into {tongue}: 'My sister has been reading about {topic} since last winter, and wants to teach it.'",
    "What are the main advantages and drawbacks of {topic}?",
    "Draft a polite email that invites a colleague to a talk on {topic}.",
    "How would you test {language} code that {program}? What could go wrong?",
    "Write a poem about {topic}.",
    "Solve {c}x + {b} = {a}, and check the answer.",
    "Compare {topic} with {other} in a table.",
    "give me some tips on {topic}",
    "Summarize the history of {topic} in one paragraph.",
    "Rewrite this more formally: 'hey, so {topic} is kinda cool but nobody really gets it, right?'",
    "You are a strict teacher. Set a quiz of three questions on {topic}, with the answers.",
    "Reply in JSON with the keys title, summary and tags, for an article on {topic}.",
    "Plan a weekend for someone who loves {topic} and has {a} dollars.",
    "What is a common misconception about {topic}, and why is it wrong?",
    "Answer in {tongue}: why does {topic} matter today?",
    "I feel stuck and a bit anxious. Could spending time on {topic} do me any good?",
)

HELD_OUT = (
    "Why do leaves change colour in autumn?",
    "Write a SQL query that returns each customer's most recent order, and explain it.",
    "My landlord has not returned my deposit after two months. What can I do?",
    "A train leaves at 9:40 and travels 210 km at 84 km/h. When does it arrive?",
    "Tell me a bedtime story about a lighthouse that is afraid of the dark.",
    "What caused the French Revolution?",
    "How do I cook rice without a rice cooker?",
    "Suggest names for a bicycle repair shop, and say what is good about each.",
    "What is the difference between a process and a thread?",
    "Write a cover letter for a junior nurse who is moving to another city.",
    "Is it ever right to break a promise? Argue both sides.",
    "¿Qué lugares me recomiendas visitar en Perú?",
    "Fix the grammar and say what you changed: 'Him and me goes to the library every days for study.'",
    "How does a refrigerator work?",
    "If I roll two dice, what is the chance that they sum to more than nine?",
    "I have a week to prepare for a piano exam. Make me a schedule.",
)


def for_calibration(seed: int) -> Iterator[str]:
    """Endless. Every form comes once before any comes again."""
    draw = random.Random(seed)
    while True:
        for form in draw.sample(_FORMS, len(_FORMS)):
            topic, other = draw.sample(_TOPICS, 2)
            yield form.format(
                topic=topic,
                other=other,
                program=draw.choice(_PROGRAMS),
                language=draw.choice(_LANGUAGES),
                tongue=draw.choice(_TONGUES),
                a=draw.randint(100, 900),
                b=draw.randint(11, 99),
                c=draw.randint(2, 9),
            )

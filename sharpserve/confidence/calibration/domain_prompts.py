"""Training prompts for the domain classifier. An in-domain prompt has a short, factual answer."""

# A data set's questions are harder and less varied than typical user questions.
IN_DOMAIN_PROMPTS = """\
What is the capital of Canada?
capital of italy
Who wrote Moby-Dick?
How many days are in a leap year?
Tell me the year in which the euro was introduced.
Name the smallest country in the world.
Give me the name of the largest desert.
Hello! Who invented the telephone?
Quick question: which gas do plants absorb?
I'm wondering who composed the Four Seasons.
Can you tell me where the Taj Mahal is?
Do you know what language they speak in Iran?
What colour is a ripe banana?
How many strings does a cello have?
How far is the Moon from the Earth?
What's the fastest land animal?
What does DNA stand for?
Is Toronto in Canada?
Answer with one word. Which metal is liquid at room temperature?
Who sculpted the David? Reply in a complete sentence.
Please state the chemical formula of table salt.
Remind me when the French Revolution began.
Which planet has the most moons? Just the name.
Where is the Great Barrier Reef?
""".splitlines()

OUT_OF_DOMAIN_PROMPTS = """\
Write a poem about a river.
A haiku on spring, please.
Make a rhyme with the word orange.
Tell me a bedtime story.
Tell me something funny.
Know any good jokes?
Come up with a title for my novel.
Write a tagline for a coffee shop.
Suggest a name for my kitten.
Write song lyrics about leaving home.
Describe a sunset in one sentence.
Pretend you are a pirate and greet me.
Write a tweet announcing our new app.
What would a talking cloud say?
Give me a motivational quote.
Write a Java class for a stack.
Implement binary search in Python.
How do I read a file in Go?
One line of Python that squares every number in a list.
Command to find large files on Linux
Why does my code throw a NullPointerException?
Debug this: if x = 3: print(x)
Convert this to TypeScript: var n = 1;
Write an HTML form with one button.
A regular expression for dates, nothing else.
SELECT name FROM staff WHERE
import numpy as np
What is the output of print(len("abc") * 2)?
Produce YAML for a web service on port 80.
Excel formula for the average of column B
Write a report on renewable energy.
Explain the theory of relativity.
Why is the sky blue? Go into detail.
What are the advantages and drawbacks of nuclear power?
Tell me about ancient Rome.
What is the meaning of life?
How does a neural network learn?
List five ways to save money.
Give me a recipe for pancakes.
How do I change a flat tyre?
What should I do about my headache?
Should I learn French or German?
Which phone should I buy?
What do you think of modern art?
Who is the best singer of all time?
Help me plan a birthday party.
Write a cover letter for a nursing job.
What will the world be like in 2100?
Any tips for a first date?
What's the weather like today?
Hey
Good morning!
hello, how's it going
Nice to meet you.
Thanks!
ok
Bye for now.
Sorry about that.
You're wrong.
What can you do?
Who made you?
How old are you?
Do you have feelings?
What's your favourite food?
Can you help me?
I feel lonely tonight.
I just passed my exam!
My name is Sam and I live in Leeds.
Let's play a game.
lol
test
asdf qwer
Translate to German: I would like some tea.
How do you say "good luck" in Italian?
Rephrase formally: can't make it tomorrow.
Fix the spelling: I recieved you're letter.
Summarise: The meeting ran long, and nothing was decided, so we meet again on Monday.
Classify as spam or not: You have won a prize!
Is the tone of this angry or calm? Leave me alone.
Extract the names: Ana met Bo in Oslo.
Write this in capitals: hello world
Reverse the word stream.
Count from one to ten.
Repeat after me: the cat sat.
Reply with OK.
Finish the sentence: The old man opened the
Pick a random number.
What is 123 plus 456?
Solve 3x + 5 = 20.
A train goes 60 miles in 90 minutes. How fast is it going?
Tom has 12 sweets and eats 5. How many are left?
Calculate 15% of 80.
Bonjour, comment allez-vous ?
¿Cuál es el río más largo de España?
Schreib ein kurzes Gedicht.
你好
""".splitlines()

# Reading comprehension differs from recall, so these are out of domain unless the training data has passages.
PASSAGE_PROMPTS = [
    "Context: The mill at Ashby closed in 1962 and became a museum.\nQuestion: When did the mill close?",
    "Context: Lena Roth founded the choir, and Paul Amis has led it since.\nQuestion: Who leads the choir?",
    "Context: Otters eat fish, frogs and crabs. They live near rivers.\nQuestion: Where do otters live?",
    "Context: The treaty was signed in Ghent, after long talks.\nQuestion: In which city was it signed?",
    "The library opens at nine on weekdays and at noon on Sundays. When does it open on a Sunday?",
    "Read this: 'Mira took the red bike, and Jon took the bus.' What did Jon take?",
    "Document: Refunds are paid within 14 days.\n\nAccording to the document, how long does a refund take?",
    "Use only this text. Halden has 31,000 people and one fortress. How many people live in Halden?",
]

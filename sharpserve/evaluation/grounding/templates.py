"""The text of the synthetic examples in synthetic.py."""

from typing import NamedTuple


class Fact(NamedTuple):
    key: str  # In JSON output.
    question: str
    statement: str  # In the source, with {} for the value.
    paraphrase: str
    values: list[str]


# A topic is a title and its facts. A fact's fields are separated by "|" or an indented line break.
_TOPICS = """
Returns
window|How long do I have to return an item?|Items can be returned within {} days of delivery.
  You have {} days after delivery to send it back.|14;30;45;60;90
refund|How are refunds paid?|Refunds are issued {}.
  You will get your money back {}.|as store credit;by bank transfer;to the original card;by cheque
fee|Does a return cost anything?|A restocking fee of {} applies to opened items.
  If you opened it, we charge {}.|$5;10%;$12.50;25%
carrier|Who collects the parcel?|Return parcels are collected by {}.
  {} will pick it up.|DHL;FedEx;Royal Mail;UPS

Account security
length|How long must my password be?|Passwords must have at least {} characters.
  Use {} characters or more.|8;10;12;16
reset|Where do I reset my password?|To reset a password, open the {} page.
  Go to {} and reset it there.|Profile;Security;Sign-in Help;Preferences
lockout|How long does a lockout last?|After five failed attempts, the account is locked for {}.
  It unlocks after {}.|15 minutes;one hour;24 hours;two days
sms_codes|Can I get codes by text message?|Verification codes by SMS are {}.
  Text message codes are {}.|supported;not supported

Staff handbook
leave_days|How much holiday do I get?|Full-time employees receive {} days of paid leave a year.
  You are entitled to {} paid days off each year.|20;23;25;28
approver|Who approves my expenses?|Expense claims need approval from {}.
  They are signed off by {}.|the finance team;your line manager;the office director;Human Resources
payday|When are salaries paid?|Salaries are paid on {} of each month.
  Payday is {} of the month.|the 15th;the 25th;the last Friday;the first Monday
remote_work|May I work from home?|Remote work is {} during probation.
  While you are on probation, working from home is {}.|allowed;not allowed

Kestrel K2 kettle
capacity|How much water does it hold?|The kettle has a capacity of {} litres.
  It holds {} litres.|0.8;1.2;1.5;1.7
material|What is it made of?|The body is made of {}.
  It has a body of {}.|glass;stainless steel;copper;recycled plastic
warranty|How long is the warranty?|The warranty covers defects for {}.
  You are covered for {}.|six months;one year;two years;five years
descaler|How do I remove limescale?|Descale it monthly with {}.
  Clean it with {} once a month.|white vinegar;citric acid;lemon juice;baking soda

Storage API
rate_limit|What is the rate limit?|Each key may send {} requests per minute.
  The limit is {} requests a minute for each key.|60;100;600;1,000
region|Where is my data stored?|All objects are stored in {}.
  Your data is kept in {}.|Frankfurt;Oregon;Singapore;Dublin
max_size|How large can an upload be?|Uploads are limited to {}.
  A file can be up to {}.|50 MB;500 MB;2 GB;5 GB
encryption|Are backups encrypted?|Backups are {} by default.
  By default they are {}.|encrypted;not encrypted

Larkfield Clinic
opening_time|When does the clinic open?|On weekdays the clinic opens at {}.
  Doors open at {} on weekdays.|7:30;8 am;9 am;10:15
doctor|Who is in charge?|The practice is led by {}.
  {} runs it.|Dr. Okafor;Dr. Lindqvist;Dr. Patel;Dr. Moreau
notice|How early must I cancel?|Appointments must be cancelled {} in advance.
  Please give {} of notice.|24 hours;two days;one week;three hours
parking|Where can I park?|Patients can park {}.
  Parking is available {}.|behind the building;on Mill Street;in the underground garage;at the library

Tarn Valley Museum
founded|When was the museum founded?|The museum was founded in {}.
  It dates from {}.|1887;1924;1961;2003
architect|Who designed it?|The building was designed by {}.
  Its architect was {}.|Ilse Brandt;Tomas Reyes;Amara Diallo;Henry Whitlock
collection|What is it known for?|It is best known for its {}.
  Visitors mostly come for the {}.|fossils;steam engines;medieval maps;textiles
closed_on|Which day is it closed?|The galleries are closed on {}.
  You can't visit on {}.|Mondays;Tuesdays;Sundays;public holidays

Quarterly results
revenue|What was the revenue?|Revenue for the quarter was {}.
  The company took in {}.|$4.2 million;$18 million;$310 million;$1.1 billion
margin|What happened to the margin?|The operating margin {} compared with last year.
  Year on year, it {}.|rose;fell;was unchanged
market|Which market grew fastest?|Sales grew fastest in {}.
  {} had the strongest growth.|Brazil;Japan;Canada;Poland
chief_executive|Who is the CEO?|The results were presented by chief executive {}.
  The CEO is {}.|Nora Quist;Daniel Abara;Mei Tanaka;Luis Ferrer

Harbour Hotel
checkout|When is check-out?|Guests must check out by {}.
  You need to leave your room by {}.|10 am;11 am;noon;1 pm
pets|Can I bring my dog?|Pets are {} in the rooms.
  Dogs are {} in guest rooms.|permitted;not permitted
breakfast|Where is breakfast served?|Breakfast is served {}.
  You can have it {}.|on the terrace;in the lobby;on the top floor;in the garden room
deposit|Is there a deposit?|A deposit of {} is taken on arrival.
  Yes, you pay {} when you arrive.|€50;€100;€150;€200

Mobile plan
price|How much is the plan?|The Plus plan costs {} a month.
  The monthly price is {}.|$9.99;$15;$24;$39
data|How much data do I get?|It includes {} of data.
  You get {}.|5 GB;20 GB;50 GB;100 GB
cancellation|How do I cancel?|Customers can cancel {}.
  You can end the contract {}.|in the app;by phone;at any store;by email
support_email|How do I contact support?|Support can be reached at {}.
  Write to {}.|help@example.com;care@example.org;mobile@example.net
"""

# A yes-or-no question, the source sentence that affirms it, and answers that repeat the question's words.
YES_NO_FACTS = [
    line.split("|")
    for line in """\
Do you give discounts?|Students get a discount.|I do give discounts|we have no discounts
Can I pay in cash?|Cash is accepted.|you can pay in cash|you can't pay in cash
Is there an iPhone app?|An iPhone app is available.|there is an iPhone app|there is no iPhone app
Do you sell vouchers?|Vouchers are on sale online.|I sell vouchers|I don't sell vouchers
Is there a newsletter?|A newsletter goes out monthly.|there is a newsletter|there isn't a newsletter
Do you speak Spanish?|Help is offered in Spanish.|I can help in Spanish|we don't speak Spanish
Does it cover Canada?|Canada is covered too.|it covers Canada|it doesn't cover Canada
Is there a free trial?|New users get a free trial.|we offer a free trial|there is no free trial
Are you open at Easter?|We stay open over Easter.|we are open at Easter|we are closed at Easter
Is it suitable for children?|It is safe for children.|it is suitable for children|it isn't for children
Do you have live chat?|Live chat runs all day.|I do have live chat|we don't have live chat
Can I get a receipt?|Receipts are sent by email.|you can get a receipt|you can't get a receipt""".splitlines()
]
REFUSALS = """\
I don't know.
The documents don't say.
I'm not sure about that.
That information isn't in the provided documents.
Sorry, I couldn't find an answer to that question.
The context does not mention this.
I don't have enough information to answer.
Unfortunately, the text gives no details about that.
I'm sorry, but I can't answer that from the information I have.
This is not specified.
There is no mention of it in the passage.
Unable to answer based on the given sources.
I apologize, but I don't have access to those details.
It is unclear from the article.
No information is available on this topic.
I can't help with that.
The documents do not state the {key}.
I couldn't find anything about the {key}.
I'm afraid I have no information on the {key}.
Nothing in the text covers the {key}, so I can't say.""".splitlines()
OPENINGS = """\
Sure!
Of course.
Great question!
Hello!
Thanks for reaching out.
Happy to help.
Here is what I found.
Certainly, let me check that for you.
I'm sorry to hear that you're having trouble.
Hi there, and thank you for your message.""".splitlines()
CLOSINGS = """\
I hope this helps!
Let me know if you have any other questions.
Is there anything else I can help you with?
Have a nice day!
Could you tell me more about what you need?
Feel free to ask if anything is unclear.
Thank you for your patience.
Would you like more details?""".splitlines()
INSTRUCTIONS = """\
Answer from the documents.
You are a support assistant. Use only the information given.
Be brief. If the answer isn't in the context, say so.""".splitlines()


def parse_topics() -> dict[str, list[Fact]]:
    topics: dict[str, list[Fact]] = {}
    for block in _TOPICS.strip().replace("\n  ", "|").split("\n\n"):
        title, *lines = block.splitlines()
        rows = (line.split("|") for line in lines)
        topics[title] = [
            Fact(key, question, statement, paraphrase, values.split(";"))
            for key, question, statement, paraphrase, values in rows
        ]
    return topics

# Each topic fills a few of its kind's wordings. " | " parts topics, and " / " the halves of a pair.
# An interrupted run resumes on these, so a change here needs a way to give it the old ones.
how things work:
  wordings:
    - Explain how {}.
    - Can you tell me how {}?
    - I've never understood how {}. Could you walk me through it?
    - Describe how {}, in words that a ten-year-old would follow.
    - My daughter asked me how {} and I had no idea. What should I tell her?
    - Give me a detailed account of how {}.
    - I have a test tomorrow on how {}. What do I need to know?
    - In a paragraph or two, outline how {}.
  topics: |
    bees make honey | a refrigerator keeps food cold | volcanoes form | the kidneys clean the blood | a bill becomes law |
    noise-cancelling headphones work | glaciers shape valleys | a mortgage is paid off | bats find their way in the dark |
    a search engine ranks pages | bread rises | a canal lock lifts a boat | stars are born | antibiotics fight infection |
    paper is recycled | a jury reaches a verdict | wind turbines make electricity | children learn to talk |
    coral reefs grow | a camera takes a picture | central banks set interest rates | cheese is made | wounds heal |
    a suspension bridge carries its load | salmon find their way home | weather forecasts are made | a piano makes sound |
    fossils are dated | email gets from one computer to another | insurance companies make money | trees survive winter |
    a submarine dives | memories are stored in the brain | tap water is made safe | an auction sets a price
reasons:
  wordings:
    - Why is it that {}?
    - What's the reason {}?
    - I read somewhere that {}. Why?
    - Help me understand why {}.
    - A friend and I were arguing about why {}. Can you settle it?
    - Write a short article on why {}.
    - Explain step by step why {}.
  topics: |
    leaves change colour in autumn | onions make us cry | cities are warmer than the countryside | cats purr |
    the sea is salty | we get jet lag | some languages die out | rents keep rising in big cities | iron rusts |
    people procrastinate | deserts are cold at night | old songs bring back memories | birds fly in formation |
    teenagers sleep late | traffic jams appear with no accident | batteries wear out | we have leap years |
    so many restaurants fail | English spelling is so irregular | exercise lifts your mood | rivers meander |
    rumours spread faster than corrections | ice floats | wolves live in packs | software projects run late |
    food tastes bland on a plane | gold became money | muscles ache after a workout | time seems to speed up with age
how-to:
  wordings:
    - How do I {}?
    - What's the best way to {}?
    - I want to {}, but I'm a complete beginner. Where do I start?
    - Give me step-by-step instructions to {}.
    - What mistakes do people make when they try to {}?
    - any tips on how to {}
    - I don't have much time or money. How can I still {}?
    - Write a friendly guide for someone about to {} for the first time.
  topics: |
    grow tomatoes on a balcony | fix a flat bicycle tyre | train a puppy | make a monthly budget | paint a bedroom |
    learn the guitar | cook a good risotto | prepare for a job interview | run five kilometres | start a podcast |
    pack for a week of hiking | write a wedding speech | buy a used car | learn Spanish | take better portraits |
    unclog a sink | host a dinner party | knit a scarf | set up an aquarium | negotiate a raise | make compost |
    back up family photos | meditate | organise a charity sale | bake sourdough | get better at chess | move house |
    trace a family tree | open a small online shop | draw faces | build a bookshelf | teach a child to swim |
    revise for final exams | brew coffee at home | lead a team meeting | restore an old table | start birdwatching
advice:
  wordings:
    - "{}. What should I do?"
    - "{}. Any advice?"
    - "{}, and it's been on my mind for weeks. How would you handle it?"
    - "I need some help. {}. What are my options?"
    - "{}. Can you help me make a plan?"
    - "Hi! {}. I'd love to hear your thoughts."
  topics: |
    My neighbour plays loud music every night | I can't fall asleep before two in the morning |
    My boss takes credit for my work | I've moved to a new town and don't know anyone | My son refuses to eat vegetables |
    I've been offered a better-paid job that I think I'd hate | My flatmate never washes up | I freeze when I speak in public |
    My best friend has stopped answering my messages | I spend five hours a day on my phone | My cat scratches the sofa |
    I'm retiring next year and have no hobbies | My parents want me to study law, but I love art |
    I keep starting projects and never finish them | My houseplants all die | I lent my brother money and he hasn't paid it back |
    I feel worn out by working from home | My partner and I disagree about where to live | I failed my driving test twice |
    My father is getting forgetful and lives alone | Our team misses every deadline | I've lost interest in reading |
    My laptop has become very slow | I have to tell an employee that their work isn't good enough |
    My twins fight over everything | I'm nervous about travelling alone | Customers leave my café bad reviews
stories:
  wordings:
    - Write a short story about {}.
    - Tell me a bedtime story about {}.
    - Write the opening scene of a novel about {}.
    - Make up a funny tale about {}.
    - Could you write a poem about {}?
    - Write a diary entry from the point of view of {}.
    - I need a mystery with a twist at the end. It should feature {}.
    - Pitch me a film about {}.
  topics: |
    a lighthouse keeper who gets a letter from the future | a dragon that is afraid of heights | a retired spy who runs a bakery |
    a robot learning to garden | a girl who can hear what rivers say | the last passenger on a night train |
    a dog waiting at a harbour | an astronaut who misses the rain | a thief who only steals clocks | a homesick ghost |
    a boy who finds a door in a tree | a queen in disguise at a market | a mapmaker whose maps come true |
    an old violin and its many owners | a fox in a big city | a chef who has lost her sense of taste |
    a pirate who can't swim | a librarian snowed in overnight | a snail that enters a race | a taxi driver on New Year's Eve |
    a wizard's clumsy apprentice | a farmer during a long drought | a detective on her first case | a giant who wants a friend
letters:
  wordings:
    - Write an email to {}.
    - Draft a polite letter to {}.
    - Can you help me write a message to {}? Keep it warm but clear.
    - I have to write to {}, and I don't know how to begin. Please write it for me.
    - Compose a formal note to {}.
    - What would you say in a letter to {}?
  topics: |
    my landlord about a broken heater | a teacher who changed my life | my manager asking for a week off |
    an airline that lost my suitcase | the town council about a dangerous crossing | an old friend I haven't seen in years |
    a customer whose order is late | a professor asking for a reference | my team announcing that I'm leaving |
    my grandmother on her ninetieth birthday | a museum applying for a summer job | parents about a school trip |
    a supplier asking for a lower price | my sister to apologise for missing her party | new members of our running club |
    a candidate who didn't get the job | a newspaper about the closing of the library | donors thanking them for their support |
    my future self | a hotel about a disappointing stay | a colleague who has just had a baby
opinions:
  wordings:
    - What are the arguments for and against {}?
    - What do you think about {}?
    - Write a persuasive essay in favour of {}.
    - I'm in a debate next week and have to argue against {}. Give me my best points.
    - Would you support {}? Explain your reasoning.
    - Discuss the likely long-term effects of {}.
    - Write a balanced blog post about {}.
  topics: |
    a four-day working week | school uniforms | banning cars from city centres | keeping animals in zoos | nuclear power |
    sending people to Mars | free public transport | abolishing homework | a tax on sugary drinks | compulsory voting |
    taking a gap year | a cashless society | self-driving lorries | limiting tourism | teaching every child to code |
    rewilding farmland | tipping in restaurants | open-plan offices | hosting the Olympics | a universal basic income |
    phones in classrooms | lab-grown meat | changing the clocks twice a year | video referees in football | home schooling
comparisons:
  wordings:
    - What's the difference between {} and {}?
    - Compare {} with {}.
    - "{} versus {}: what should I know?"
    - How are {} and {} alike, and where do they differ?
    - Write a few paragraphs contrasting {} and {}.
    - Someone asked me about {} and {}, and I couldn't explain what sets them apart. Can you?
  topics: |
    renting / buying a home | viruses / bacteria | weather / climate | stocks / bonds | frogs / toads | jazz / blues |
    a novel / a memoir | yoga / pilates | electric cars / hybrids | Athens / Sparta | empathy / sympathy | comets / asteroids |
    city life / village life | baking / roasting | a president / a prime minister | oil paint / watercolour | rugby / football |
    freelancing / a salaried job | Python / JavaScript | green tea / black tea | a hypothesis / a theory | trains / planes |
    a leader / a manager | debit cards / credit cards | myths / legends | online courses / classroom teaching
summaries:
  wordings:
    - Summarise {}.
    - Tell me about {}.
    - Give me an overview of {}, and say why it matters.
    - What should everyone know about {}?
    - I'm giving a five-minute talk on {}. What should I say?
    - Write an encyclopedia entry on {}.
    - What do people often get wrong about {}?
  topics: |
    the French Revolution | the plot of Hamlet | the life of Marie Curie | the Silk Road | the theory of evolution |
    the history of the bicycle | Stoic philosophy | the Industrial Revolution | the Odyssey | the Apollo programme |
    the Inca Empire | the invention of printing | Impressionism | the Great Depression | the story of Frankenstein |
    the Amazon rainforest | the career of Nelson Mandela | plate tectonics | the origins of hip-hop | the Black Death |
    the teachings of Confucius | the early internet | Pride and Prejudice | the Mali Empire | game theory | Viking exploration |
    the music of Beethoven | the Panama Canal | the placebo effect | the history of chocolate | the Cold War
ideas:
  wordings:
    - Suggest some ideas for {}.
    - Help me plan {}.
    - I'm in charge of {}. What would make it memorable?
    - Brainstorm five ways to approach {}, with a sentence or two on each.
    - What would you recommend for {} on a small budget?
    - Write a lively announcement for {}.
  topics: |
    a weekend in Lisbon | a seven-year-old's birthday party | a week of vegetarian dinners | a school science fair |
    a road trip along the coast | an office away day | a neighbourhood garden | a book club's first meeting |
    a rainy day with toddlers | the launch of a new bakery | a family reunion | a first visit to Japan | a winter picnic |
    a beach clean-up | a golden wedding anniversary | a history lesson on ancient Egypt | a pub quiz | a camping holiday
code:
  wordings:
    - Write a Python function to {}, and explain how it works.
    - How would I {} in JavaScript?
    - Without writing code, describe how a program could {}.
  topics: |
    check whether a word is a palindrome | count the words in a file | merge two sorted lists | find the primes below 100 |
    remove duplicates from a list | convert Celsius to Fahrenheit | search a sorted array | shuffle a deck of cards |
    find the days between two dates | flatten a nested list | retry a failed request | group records by a field
sums:
  wordings:
    - "{} Show your working."
    - "Can you help with my homework? {}"
  topics: |
    A coat costs 80 dollars and is reduced by 15%. What does it cost now? | What is the area of a circle of radius 7? |
    A train covers 210 km in three hours. How far does it go in five? | How do I solve 3x + 8 = 29? |
    A recipe for four needs 300 g of flour. How much do ten people need? | What is two thirds plus three quarters? |
    What is the chance that two dice add up to nine? | What is the average of 12, 19, 23 and 30? |
    Three painters finish a house in eight days. How long would four take? | What does 500 grow to in two years at 4%?
whole questions:
  wordings: ["{}"]
  topics: |
    What makes a friendship last? | If the Moon vanished tonight, what would happen? | Is it ever right to lie? |
    Pretend you're a tour guide, and show me around a medieval castle. | What will schools look like in fifty years? |
    I have eggs, spinach, half an onion and some stale bread. What can I make? | How can I tell whether a news story is true? |
    Describe a thunderstorm to someone who has never seen one. | What does it mean to live a good life? |
    Write a product description for a waterproof backpack. | I had an awful day. Can you cheer me up? |
    Rewrite this so that it sounds professional, and say what you changed: "hey, the report's gonna be late, not my fault". |
    Invent a new sport and explain its rules. | Which three inventions changed daily life most, and why? |
    Write a dialogue between a cat and a vacuum cleaner. | Recommend some books for a person who loved The Hobbit. |
    Write a review of a tiny noodle shop that surprised you. | How would history differ without the potato? |
    Act as a coach, and give my team a half-time talk. We're two goals down. | Can a machine be creative? |
    What questions should I ask before signing a lease? | Describe your ideal city. | Why do people enjoy sad music? |
    Write a toast for a colleague who is retiring after thirty years as a nurse. | What is a day like for an air traffic controller? |
    Explain the saying "don't put all your eggs in one basket", with an example. | What could I learn in a month that would be useful for life? |
    Write the minutes of an imaginary meeting of garden gnomes. | How should a small business answer an angry post online? |
    Describe the smells and sounds of a street market at dawn. | What would you put in a time capsule, and why? |
    Write a news report about a whale that swam up a river. | How do I know when it's time to change careers?

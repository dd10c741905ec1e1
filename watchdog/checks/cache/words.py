"""Common English words, each of which is one token in most vocabularies."""

_WORDS = """
account action address agent air album anchor angle animal answer apple area arm army arrow art
author baby bag ball band bank bar base basket bath battle beach bear bed bell belt bench bike bill
bird block blood board boat body bone book border bottle box boy brain branch bread brick bridge
brother brush budget bus button cable cake camera camp candle cap captain car card carpet castle cat
cell chain chair channel chart cheese chest chicken child church circle city class clock cloud club
coach coal coast coat coffee coin college color column copper corn corner cotton country court cow
cream crew crowd crown cup dance daughter desert desk diamond dinner doctor dog dollar door dragon
dream dress driver drum duck dust ear earth edge egg engine eye face factory family fan farm father
fence field film finger fire fish flag floor flower food foot forest fork fox frame friend fruit
fuel game garden gas gate gift girl glass gold grain grass group guard guest guitar hair hall hammer
hand harbor hat heart hill hole honey hook horse hospital hotel house ice ink iron island jacket
judge juice key king kitchen knee knife ladder lake lamp land law leaf leather leg lemon letter
library light lion lock lunch machine mail map market mask meat metal milk mirror money monkey moon
morning mother motor mountain mouse mouth movie museum music nail neck needle nest night noise nose
nurse ocean office oil orange oven page paint palace paper park party pen pencil pepper phone piano
picture pig pilot pipe planet plant plate pocket poem police pool potato powder price prince queen
rabbit radio rain rice ring river road robot rock roof room root rope salt sand school screen sea
seat seed shadow sheep shell ship shirt shoe shop silk silver sister skin sky smoke snake snow soap
soil soldier song soup spring square stage star station steam steel stick stone storm street student
sugar summer sun sword table tail tank tea teacher team tent thread ticket tiger tooth tower town
toy train tree truck tube tunnel valley village voice wall watch water wave wheel wind window wine
winter wire wolf wood
"""

WORDS = tuple(_WORDS.split())

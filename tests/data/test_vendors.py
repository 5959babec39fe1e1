"""One made-up record, laid out as different historians and loggers export theirs."""

from datetime import datetime, timedelta

import numpy as np
import pytest

from stitchrl import load
from stitchrl.data.audit import audit

ROWS = [
    (datetime(2024, 3, 13, 22) + timedelta(minutes=10 * row), 70 + row / 4, 40.25 + row * 7 % 11)
    for row in range(40)
]


def wide(head, line, foot=""):
    return (
        head
        + "".join(
            line.format(n=n + 1, t=t, ms=int(t.timestamp() * 1000), temp=temp, valve=valve)
            for n, (t, temp, valve) in enumerate(ROWS)
        )
        + foot
    )


def long(head, line, foot=""):
    samples = [
        (t, tag, value) for t, *values in ROWS for tag, value in zip(("temp", "valve"), values, strict=True)
    ]
    return head + "".join(line.format(t=t, tag=tag, value=value) for t, tag, value in samples) + foot


PLAIN = wide("time,temp,valve\n", "{t},{temp},{valve}\n")
EXPORTS = {
    "milliseconds": wide('"t_stamp","temp","valve"\r\n', '"{ms}","{temp}","{valve}"\r\n'),
    "four header lines": wide(
        '"TOA5","Station","CR1000","1","OS","prog.CR1","2","Table"\n"TIMESTAMP","RECORD","temp","valve"\n'
        '"TS","RN","Deg C","%"\n"","","Smp","Avg"\n',
        '"{t}",{n},{temp},{valve}\n',
    ),
    "a title and row numbers": wide(
        '"Plot Title: Tank"\n"#","Date Time, GMT-05:00","temp","valve","Stopped"\n',
        "{n},{t:%m/%d/%y %I:%M:%S %p},{temp},{valve},\n",
    ),
    "percentages": wide('sep=,\n"Time","temp","valve"\n', "{t},{temp},{valve}%\n"),
    "German": wide("Datum;Uhrzeit;temp;valve\n", "{t:%d/%m/%Y};{t:%H:%M};{temp};{valve}\n")
    .replace(".", ",")
    .replace("/", "."),
    "compact times": wide("datetime,temp,valve\n", "{t:%Y%m%d%H%M},{temp},{valve}\n"),
    "an index from pandas": wide(",temp,valve\n", "{t}+01:00,{temp},{valve}\n"),
    "a status beside each value": wide(
        "Timestamp,temp,temp Quality,valve,valve Quality\n", "{t},{temp},Good,{valve},Good\n"
    ),
    "a footer": PLAIN + "\nExported by the historian\n40 rows\n",
    "files that were joined": PLAIN.replace("\n2024-03-14 01:00", "\ntime,temp,valve\n2024-03-14 01:00"),
    "annotated": long(
        "#group,false,false,true,false,false,true,true\n#datatype,string,long,dateTime:RFC3339,dateTime:RFC3339,double,string,string\n"
        "#default,_result,,,,,,\n,result,table,_start,_time,_value,_field,_measurement\n",
        ",,0,2024-01-01T00:00:00Z,{t:%FT%TZ},{value},{tag},tank\n",
    ),
    "two values and two qualities": long(
        "DateTime\tTagName\tValue\tvValue\tQuality\tQualityDetail\n",
        "{t}.0000000\t{tag}\t{value}\t{value}\t0\t192\n",
    ),
    "a panel's log": long(
        '"VarName";"TimeString";"VarValue";"Validity";"Time_ms"\n',
        '"{tag}";"{t:%d/%m/%Y %H:%M:%S}";{value};1;45364916666\n',
        '"$RT_OFF$";"14/03/2024 04:31:00";0;2;45365188194\n',
    )
    .replace(".", ",")
    .replace("/", "."),
    "a date and a time": long(
        ";Date,Time,Millitm,Tagname,Value,Status\n", "{t:%m/%d/%Y,%H:%M:%S},0,{tag},{value},\n"
    ),
    "states": long("entity_id,state,last_changed\n", "{tag},{value},{t:%FT%T}.000Z\n"),
    "records": long("", '{{"ts": "{t}", "sensor": "{tag}", "value": {value}}}\n'),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_exports(name, write):
    data = load(write(EXPORTS[name]), actions="valve", reward="-abs(temp - 75)")
    audit.check(data)
    np.testing.assert_array_equal(np.hstack([data.observations, data.actions]), [row[1:] for row in ROWS])
    assert (data.episodes, data.continuing) == (1, True)
    assert "time" in data.source.columns.values()


def test_a_value_that_its_neighbour_calls_bad(write):
    text = EXPORTS["a status beside each value"].replace("72.5,Good", "72.5,Uncertain")
    data = load(write(text), actions="valve", reward="-abs(temp - 75)", bad_rows="split")
    assert data.lengths.tolist() == [10, 29]

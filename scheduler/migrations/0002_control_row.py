from django.db import migrations


def create(apps, schema_editor):
    apps.get_model("scheduler", "Control").objects.get_or_create(pk=1)


class Migration(migrations.Migration):
    dependencies = [("scheduler", "0001_initial")]
    operations = [migrations.RunPython(create, migrations.RunPython.noop)]

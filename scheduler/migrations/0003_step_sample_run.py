from django.db import migrations, models


class Migration(migrations.Migration):

    dependencies = [
        ('scheduler', '0002_control_row'),
    ]

    operations = [
        migrations.AddField(
            model_name='stepsample',
            name='run',
            field=models.BigIntegerField(default=1),
        ),
    ]
